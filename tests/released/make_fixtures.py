"""Make the folder `fixtures/`: tiny runs of the released qarl, and a record of what that release does with them.

It was run once, with commit c429e22 installed. The fixtures stand for what users have stored, so never make them again
with newer code. For a later release, add a second folder.
"""

import contextlib
import io
import json
import os
import re
import shutil
import string
import sys
import tempfile
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tiny
from ranks.launch import finish, torchrun
from released import program
from released.stored import FIXTURES, PLACEHOLDER, RUNS, exported_digests, replace_in_settings, score
from training.runs import responses, write_rows

import qarl

ALPHABET = string.digits + string.ascii_lowercase + "WABC+-?:.Ġ" + "Ċ"  # The last two are a space and a line end.
SIZES = {
    "vocab_size": len(ALPHABET) + 1,
    "eos_token_id": len(ALPHABET),
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
}
REWARD = """def parity(completion_ids, **_):
    return [float(sum(ids) % 2) for ids in completion_ids]
"""


def write_models():
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(ALPHABET)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=tiny.TEMPLATE, eos_token="<|endoftext|>"
    )
    dense = tiny.make_model("llama", **SIZES)
    moe = tiny.make_model("qwen3_moe", **SIZES, num_experts=2, num_experts_per_tok=2)
    for name, model in {"dense": dense, "moe": moe}.items():
        model.bfloat16().save_pretrained(name)
        tokenizer.save_pretrained(name)


def write_inputs():
    sums = [{"question": f"What is {n} + {n}?", "answer": str(2 * n)} for n in range(12)]
    write_rows(Path("train.jsonl"), sums[:8])
    write_rows(Path("sums.jsonl"), sums[8:])
    Path("train.csv").write_text("question,answer\n" + "".join(f"{row['question']},{row['answer']}\n" for row in sums))
    # The release left the table out of the prompt.
    question = "What is the price of item {}?"
    table = "\n".join(f"item {n} has a price of {3 * n} coins." for n in range(8))
    rows = [{"table": table, "question": question.format(n), "answer": str(3 * n)} for n in range(8)]
    write_rows(Path("table.jsonl"), rows)
    Path("reward.py").write_text(REWARD)


def train(name, out, steps):
    arguments = ["train", *RUNS[name], "--out", out, "--steps", steps]
    if name == "full-w4a16":
        code, _, errors = finish(torchrun(2, "-m", "qarl", *arguments))
        assert code == 0, errors
    else:
        program.command(*arguments)


def record_run(name, scratch):
    train(name, name, steps=2)
    scheme = name.split("-")[1]
    longer = shutil.copytree(name, scratch / name)
    train(name, longer, steps=3)
    formats = ["hf", "compressed-tensors", *(["peft"] if name.startswith("lora") else [])]
    return {
        "logprobs": score(qarl.load(name, scheme)),
        "exports": {format: exported_digests(name, scratch / f"{name}-{format}", format) for format in formats},
        "third prompts": [row["prompt"] for row in responses(longer, step=3)],
    }


def check_that_the_program_uses_every_flag():
    for name in ["train", "eval", "data", "mismatch", "report", "export", "doctor"]:
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(help_text := io.StringIO()):
            program.main([name, "--help"])
        flags = set(re.findall(r"(?m)(?:^  |, )(--[a-z-]+)(?= [A-Z{]|  |,|$)", help_text.getvalue())) - {"--help"}
        unused = flags - program.USED_FLAGS[name]
        assert not unused, (name, unused)


def main():
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        folder = scratch / "fixtures"
        folder.mkdir()
        os.chdir(folder)
        write_models()
        write_inputs()
        runs = {name: record_run(name, scratch) for name in RUNS}
        os.chdir(shutil.copytree(folder, scratch / "program"))
        interface = {part.__name__: part() or {} for part in program.PARTS}
        check_that_the_program_uses_every_flag()

        (folder / "recorded.json").write_text(json.dumps({"runs": runs, "interface": interface}, indent=1) + "\n")
        replace_in_settings(folder, str(folder), PLACEHOLDER)
        shutil.copytree(folder, FIXTURES, ignore=shutil.ignore_patterns("report.html", "__pycache__", "*.lock"))


if __name__ == "__main__":
    main()
