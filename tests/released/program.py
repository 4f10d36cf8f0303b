"""A user's program, written for the release, that uses each of its public names, flags and keys.

It runs in a copy of `fixtures/`. It asserts what the released docs promise, and returns the keys of all that it read.
The released code passes it, so a change that needs an edit here breaks somebody's program.
"""

import contextlib
import io
import json
import math
import os
import shlex
import tomllib
from collections import defaultdict
from pathlib import Path

import torch

import qarl
from qarl.cli import main

USED_FLAGS = defaultdict(set)

DEVICE = "--device cpu"
QUANTIZATION = "--scheme w4a8 --group-size 32 --scale-rule absmax --unquantized down_proj --head-scheme w8a8"
PROMPTS = "--system-prompt add. --prompt-template q:{prompt} --chat-template-args enable_thinking=false"
ENGINE = "--kv-cache-gib 0.01 --rollout-batch 16 --prefill-tokens 64 --cuda-graphs --no-cuda-graphs"
SAMPLING = "--max-new-tokens 6 --temperature 0.9 --stop z --seed 1 --samples-per-prompt 4 --max-prompt-tokens 100"
POLICY = f"{DEVICE} {QUANTIZATION} {PROMPTS} {ENGINE} {SAMPLING}"
COLUMNS = "--prompt-column question --answer-column answer"
REWARD_LIMITS = "--reward-timeout 60 --reward-workers 1"
TRAINING = """
    --model dense --out all-flags --data train.jsonl --eval-data sums.jsonl --steps 2 --prompts-per-step 2
    --truncated keep --no-dynamic-sampling --dynamic-sampling --resample-rounds 1 --no-memory-check --memory-check
    --save-every 1 --keep-checkpoints 1 --top-k 0 --top-p 1 --sampler builtin
    --reward math own.py:trl own.py:verl --reward-weights 1 2 0.5 --overlong-tokens 2 --overlong-penalty 0.5
    --learner aligned --updates-per-step 2 --micro-batch-tokens 200 --no-recompute-activations --recompute-activations
    --lora-rank 2 --objective tbpo --correction none --kl-coef 0.01
    --tbpo-eps-high 0.1 --tbpo-delta-low 0.2 --tbpo-delta-high inf --tbpo-cap 3 --tbpo-beyond-cap drop
    --optimizer adamw --lr 0.01 --weight-decay 0.1 --warmup-steps 1 --decay-steps 2 --decay-shape linear
    --min-lr 0.001 --max-grad-norm 2 --eval-every 1 --eval-samples 2 --eval-temperature 0.8
"""
# Each reward names every argument of its convention.
OWN_REWARDS = """
def trl(prompts, completions, completion_ids, question, answer, solution, trainer_state, log_metric, log_extra):
    assert len(prompts) == len(completions) == len(question) and answer == solution
    assert isinstance(completions[0], str) and isinstance(trainer_state.global_step, int)
    log_metric("own", 0.25)
    log_extra("own", [0] * len(completions))
    return [float(sum(ids) % 2) for ids in completion_ids]


async def verl(data_source, solution_str, ground_truth, extra_info):
    assert data_source == "" and ground_truth == extra_info["answer"]
    return {"score": 0.5, "characters": len(solution_str)}
"""
# Released values that the runs below do not use. Some need a GPU, a server or an account.
OTHER_VALUES = [
    *("quickstart", "word-problems", "qwen2.5-math-1.5b", "qwen2.5-math-7b", "qwen3-8b-base", "qwen3-30b-a3b-base"),
    *(f"--objective {name}" for name in ["dual-clip", "dapo", "dr-grpo", "gspo", "cispo", "positive-only"]),
    *(f"--objective grpo --correction {name}" for name in ["tis", "mis", "seq-tis", "seq-mis"]),
    *(f"--scheme {name} --head-scheme {name}" for name in ["bf16", "w8a8", "w4a8", "w4a16", "fp8"]),
    "--truncated zero --tbpo-beyond-cap clamp --decay-shape cosine --scale-rule search --device auto",
    "--truncated mask --learner bf16 --optimizer muon --epochs 1.5 --device cuda --eval-data held-out",
    "--trackers tensorboard wandb --reward choice",
    "--sampler vllm --vllm-url http://localhost:8000 --vllm-timeout 10",
]


def command(*words, status=0):
    """Run `qarl WORDS`. Gives its standard output, or its standard error when it is expected to fail."""
    words = [str(word) for word in words]
    USED_FLAGS[words[0]].update(words)
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        code = main(words)
    assert code == status, f"qarl {shlex.join(words)}\n{errors.getvalue()}"
    return errors.getvalue() if status else output.getvalue()


def json_of(line):
    return json.loads(command(*line.split(), "--json"))


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def keys_of(value):
    """The path of every key in nested JSON data."""
    if isinstance(value, list):
        return sorted({path for item in value for path in keys_of(item)})
    if not isinstance(value, dict):
        return []
    nested = [f"{key} > {path}" for key, item in value.items() for path in keys_of(item)]
    return sorted([*value, *nested])


def use_train_command():
    Path("own.py").write_text(OWN_REWARDS)
    summary = json_of(f"train {TRAINING} {POLICY} {COLUMNS} {REWARD_LIMITS}")
    run = Path(summary["out"])
    metrics = lines_of(run / "metrics.jsonl")
    assert [row["step"] for row in metrics] == [0, 1, 2]
    assert (metrics[1]["mismatch/max_abs"], metrics[1]["reward/failures"]) == (0, 0)
    assert (metrics[1]["reward/trl/own"], metrics[1]["reward/verl"]) == (0.25, 0.5)
    for flags in OTHER_VALUES:
        # Settings are checked first, so an error about the data shows that they were accepted.
        error = command("train", *flags.split(), "--model", "dense", "--data", "absent.jsonl", status=2)
        assert "absent.jsonl" in error, flags
    return {
        "train --json": keys_of(summary),
        "metrics.jsonl": keys_of(metrics),
        "rollouts": [key for key in keys_of(lines_of(run / "rollouts/step-000001.jsonl")) if "errors >" not in key],
        "checkpoint.json": sorted(json.loads((run / "checkpoints/step-000002/checkpoint.json").read_text())),
        "run folder": sorted(path.name for path in run.glob("[!.]*")),
    }


def use_other_commands():
    rewards = f"--reward math --reward-weights 1 {REWARD_LIMITS}"
    limits = "--top-k 20 --top-p 0.9 --max-problems 3"
    evaluation = json_of(f"eval dense --data sums.jsonl {POLICY} {COLUMNS} {rewards} {limits}")
    assert evaluation["sets"]["sums"]["problems"] == 3

    costs = json_of(f"mismatch moe --data sums.jsonl --prompt-column question --max-problems 2 {POLICY}")
    assert costs["schemes"]["w4a8"]["aligned_learner"]["max_abs"] == 0

    problems = command("data", "sums.jsonl", *COLUMNS.split(), "--json").splitlines()
    first = json.loads(problems[0])
    assert (len(problems), first["prompt"], first["answer"]) == (4, "What is 8 + 8?", "16")
    assert "What is 8 + 8?" in command("data", "sums.jsonl", "--no-answer")

    report = json_of("report full-w8a8 lora-w8a8 --out both.html")
    assert Path(report["report"]).is_file()

    export = json_of(f"export moe --out served --format compressed-tensors --plain-experts {QUANTIZATION}")
    for checkpoint in ["best", "last", "2"]:
        command("export", "full-w8a8", "--out", f"at-{checkpoint}", "--checkpoint", checkpoint)

    doctor = json_of(f"doctor {DEVICE}")
    assert doctor["ok"]
    return {
        "eval --json": keys_of(evaluation),
        "mismatch --json": keys_of(costs),
        "export --json": keys_of(export),
        # What is under these two depends on the machine.
        "doctor --json": keys_of(doctor | {"versions": None, "environment": None}),
    }


def use_train_function():
    def odd_length(completions, **kwargs):
        return [float(len(text) % 2) for text in completions]

    seen = []

    def stop_at_once(metrics):
        seen.append(metrics)
        return True

    Path("recipe.toml").write_text('model = "dense"\nmax_new_tokens = 4\n')
    rows = lines_of("train.jsonl")
    run = qarl.train("recipe.toml", callback=stop_at_once, data=rows, reward=odd_length, out="from-python")
    assert run.path == Path(os.fspath(run))
    assert run.path.samefile("from-python")
    assert run.metrics == seen == lines_of(run.path / "metrics.jsonl")
    assert 0 <= run.metrics[0]["reward/odd_length"] <= 1

    try:
        qarl.train(recipe="recipe.toml", data=rows, no_such_setting=1)
    except qarl.QarlError as error:
        assert "such" in str(error)
    else:
        raise AssertionError("an unknown setting was accepted")

    config = tomllib.loads((run.path / "config.toml").read_text())
    given = {"model", "data", "reward", "out"}
    return {"defaults": [f"{name} = {json.dumps(config[name])}" for name in sorted(config.keys() - given)]}


def use_policy():
    quantization = {"group_size": 32, "scale_rule": "absmax", "unquantized": ["down_proj"], "head_scheme": "w8a8"}
    prompts = {"system_prompt": "add.", "prompt_template": "q:{prompt}", "chat_template_args": {"unused": 1}}
    engine = {"kv_cache_gib": 0.01, "rollout_batch": 4, "prefill_tokens": 32, "cuda_graphs": False}
    policy = qarl.load("dense", "w4a16", device="cpu", **quantization, **prompts, **engine)

    three_forms = ["1 + 1", [{"role": "user", "content": "2 + 2"}], [1, 2, 3]]
    by_position = policy.generate(three_forms, 2, 5, 0.7, 3, True)
    by_name = policy.generate(
        prompts=three_forms, samples=2, max_new_tokens=5, temperature=0.7, seed=3, ignore_eos=True
    )
    assert [rollout.token_ids for rollout in by_position] == [rollout.token_ids for rollout in by_name]
    assert len(by_position) == 6
    assert by_position[-1].prompt_ids == [1, 2, 3]
    for rollout in by_position:
        assert isinstance(rollout.text, str)
        assert isinstance(rollout.token_ids, list)
        assert (len(rollout.token_ids), rollout.finished, rollout.logprobs.dtype) == (5, False, torch.float32)
        assert policy.logprobs(rollout.prompt_ids, rollout.token_ids, 0.7).equal(rollout.logprobs)

    rollouts = qarl.load(model=Path("dense"), scheme="bf16").generate(["1"], top_k=5, top_p=0.9, stop=["z"])
    assert len(rollouts) == 8
    assert all("z" not in rollout.text and len(rollout.token_ids) <= 64 for rollout in rollouts)
    assert not policy.logprobs(prompt_ids=[1], token_ids=[2], temperature=1.0).requires_grad


def use_grader():
    assert qarl.grade(r"The total is \boxed{1,000}.", "1000") is True
    assert qarl.grade(response="The answer is 19 or 20.", answer="19") is False


def use_loss():
    # The ratio is e^0.1 and the sampler's weight is e^0.2, so each of the three log-probs has its own effect.
    old_logprobs = torch.full((1, 2), -1.0)
    tensors = {
        "logprobs": old_logprobs + 0.1,
        "old_logprobs": old_logprobs,
        "rollout_logprobs": old_logprobs - 0.2,
        "advantages": torch.tensor([3.0]),
        "mask": torch.ones(1, 2),
    }
    band = {"eps_high": 0.5, "delta_low": 0.5, "delta_high": 0.5, "cap": 2.0, "beyond_cap": "drop"}
    loss, metrics = qarl.tbpo_loss(*tensors.values(), **band)
    assert math.isclose(loss, -3 * math.exp(0.3), rel_tol=1e-5)
    assert math.isclose(metrics["correction/mean"], math.exp(0.2), rel_tol=1e-5)
    assert metrics["band/dropped"] == 0
    assert qarl.tbpo_loss(**tensors)[1]["band/dropped"] == 1


PARTS = [use_train_command, use_other_commands, use_train_function, use_policy, use_grader, use_loss]
