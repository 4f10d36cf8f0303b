import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from training.runs import HELD_OUT, SHORT, flags, metrics, reward, write_rows

from qarl.cli import main
from qarl.model.folder import ModelFolder
from qarl.training.recipes import bundled_names, resolve


@pytest.fixture
def command(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = flags(model=tiny_model(), out="run", **SHORT)

    def run(*words):
        data = [] if "--data" in words else ["--data", str(write_rows(tmp_path / "sums.jsonl"))]
        first = 0 if not words or words[0].startswith("-") else 1
        return main(["train", *words[:first], *data, *usual, *words[first:]])

    return run


def test_progress_goes_to_standard_error_and_the_result_to_standard_output(command, capfd):
    held_out = write_rows(Path("products.jsonl"), HELD_OUT)
    words = ["--reward", "math", reward("parity"), "--eval-data", str(held_out)]
    assert command(*words) == 0
    out, err = capfd.readouterr()
    assert "step 2/2" in err and "step 2/2" not in out
    assert all(part in out for part in ("Accuracy on products", "before (", "after  (", "any step: 0\n", "run/model"))
    assert command(*words) == 0
    assert capfd.readouterr().out == out
    assert command(*words, "--json", "--steps", "3") == 0
    rows = metrics("run")
    accuracy = {"before": rows[0]["eval/products/accuracy"], "after": rows[3]["eval/products/accuracy"]}
    expected = {"out": "run", "model": "run/model", "steps": 3, "mismatch": 0, "accuracy": {"products": accuracy}}
    result = json.loads(capfd.readouterr().out)
    assert result.pop("evaluation")["products"]["gain"] == accuracy["after"] - accuracy["before"]
    assert result == expected


def test_data_with_a_part_held_out_is_read_and_described_once(command, capfd):
    assert command("--eval-data", "held-out") == 0
    out, err = capfd.readouterr()
    assert "Accuracy on held-out" in out
    assert (err.count("sums.jsonl: 8 problems"), err.count("6 problems to train on, 2 held out")) == (1, 1)


def test_flags_may_repeat_and_replace_the_recipes_values(command):
    for name in "abc":
        write_rows(Path(f"{name}.jsonl"), HELD_OUT)
    lists = ["--data", "a.jsonl", "b.jsonl", "--data", "arithmetic", "--eval-data", "b.jsonl", "--eval-data", "c.jsonl"]
    rewards = ["--reward", reward("parity"), "--reward", reward("one"), "--reward-weights", "1", "-0.5"]
    assert command("quickstart", *lists, *rewards, "--sampler", "builtin", "--scheme", "fp8") == 0
    config, last = tomllib.loads(Path("run/config.toml").read_text()), metrics("run")[-1]
    assert [Path(source).name for source in config["data"]] == ["a.jsonl", "b.jsonl", "arithmetic"]
    assert (config["scheme"], config["updates_per_step"]) == ("fp8", resolve("quickstart", {}).loop.updates_per_step)
    assert [key for key in last if key.endswith("accuracy")] == ["eval/b/accuracy", "eval/c/accuracy"]
    assert last["reward/mean"] == last["reward/parity"] - 0.5


BAD_INPUT = {
    "--data missing.csv": "missing.csv: no such file",
    "--eval-data missing.csv": "missing.csv: no such file",
    "--answer-column result": "--answer-column",
    "--sceme w8a8": "Did you mean --scheme?",
    "--max_new_tokens=5": "Did you mean --max-new-tokens?",
    "--learning-rate 1": "Did you mean --lr?",
    "--zzz": "qarl train --help",
    "--lr 1 stray word": "word was not expected",
    "--lr": "expected one argument",
    "--lr fast": "--lr cannot be 'fast'",
    "--lr nan": "--lr cannot be",
    "--steps 0": "--steps cannot be",
    "--epochs 1": "not both",
    "--scheme int3": "w4a16",
    "--sampler vllm": "--vllm-url",
    "--samples-per-prompt 1": "at least two",
    "--temperature 0": "--temperature above 0",
    "--top-p 0.8": "another distribution",
    "--eval-temperature 1e-9": "--eval-temperature must be",
    "--eval-samples 4 --eval-temperature 0": "would be the same",
    "--top-k 5": "another distribution",
    "--updates-per-step 9": "8 responses",
    "--prompts-per-step 99999999999": "Lower --prompts-per-step",
    "--correction tis": "--objective",
    "--overlong-tokens 7": "--max-new-tokens",
    "--max-new-tokens 512": "512 positions",
    "--max-prompt-tokens 3": "every prompt is over 3",
    "--scheme w4a16 --group-size 128": "--group-size 32",
    "--unquantized nothing": "matches no layer",
    "--reward mine.py": "name of its function",
    "--reward math quickstart": "before the flags",
    "--stop END typo.toml": "before the flags",
    "--out ~nobody-by-this-name/run --model other": "no config.json",
    "owner/model": "after --model",
    "--reward exact": "FILE.py:FUNCTION",
    "--reward missing.py:f": "does not exist",
    "--reward ~nobody-by-this-name/r.py:f": "does not exist",
    "--reward choice": "letters",
    "--model ./missing": "no model folder",
    "--model ~nobody-by-this-name/model": "no model folder",
    "--model gpt2": "gpt2",
    "--model other": "no config.json",
    "--out other": "holds other files",
    "--out other/notes.txt": "is a file",
    "--out other/notes.txt/run": "Choose another --out",
    "missing.toml": "quickstart",
    "other": "Give a TOML file",
    "other/notes.txt": "not valid TOML",
    "typo.toml": "no setting named max_new_token. Did you mean max_new_tokens?",
    "types.toml": "--seed cannot be",
}


@pytest.mark.parametrize("words", BAD_INPUT)
def test_bad_input_is_refused_in_a_line_before_any_weight_is_read(command, tiny_model, monkeypatch, capfd, words):
    Path("other").mkdir()
    Path("other/notes.txt").write_text("my notes")
    Path("typo.toml").write_text("max_new_token = 5")
    Path("types.toml").write_text("seed = [1]")
    Path("gpt2").mkdir()
    Path("gpt2/config.json").write_text('{"model_type": "gpt2"}')
    tiny_model()
    capfd.readouterr()
    monkeypatch.delattr(ModelFolder, "value")
    assert command(*words.split()) == 2
    out, err = capfd.readouterr()
    assert err.splitlines()[-1].startswith("error: ") and BAD_INPUT[words] in err.splitlines()[-1]
    assert not out and "Traceback" not in err
    assert not Path("run").exists() and [path.name for path in Path("other").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("words", "message"),
    [("", "COMMAND"), ("trian", "train"), ("--json train", "comes first"), ("train", "--model is required")],
)
def test_an_incomplete_command_says_what_is_missing(capsys, words, message):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


def test_bad_input_is_refused_without_importing_torch(tmp_path):
    code = "import sys; from qarl.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    words = ["train", "quickstart", "--reward", "missing.py:f"]
    assert subprocess.check_output([sys.executable, "-c", code, *words], cwd=tmp_path, text=True) == "2 False\n"


def test_a_finished_run_whose_log_was_deleted_still_gives_its_model(command, capsys):
    assert command("--eval-data", "sums.jsonl") == 0
    Path("run/metrics.jsonl").unlink()
    assert command("--eval-data", "sums.jsonl") == 0
    assert "has lost step 2" in capsys.readouterr().err
    assert [(row["step"], "eval/sums/accuracy" in row) for row in metrics("run")] == [(2, True)]


def test_a_run_folder_is_a_model_to_train_further(command):
    assert command("--reward", reward("parity")) == 0
    shutil.move("run", "first")
    assert command("--model", "first", "--lr", "0", "--steps", "1") == 0
    assert Path("run/model/model.safetensors").read_bytes() == Path("first/model/model.safetensors").read_bytes()


@pytest.mark.parametrize("name", bundled_names())
def test_a_bundled_recipe_has_a_folder_of_its_own(name):
    assert resolve(name, {"data": "arithmetic"}).run.out.name == name
