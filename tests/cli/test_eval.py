import json
from itertools import combinations
from statistics import fmean

import pytest
import tiny

import qarl
from qarl.cli import main
from qarl.data.arithmetic import arithmetic
from qarl.evaluate import sets as eval_sets
from qarl.sample.detokenizer import Detokenizer
from qarl.sample.engine import Engine

PROMPTS = ["What is a cat?", "Zero", "12 + 30 =", "Name three rivers.", "why", "BIG WORDS"]
PARITY = "def parity(completions, **_):\n    return [sum(map(ord, text)) % 2 for text in completions]\n"


def evaluate(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(autouse=True)
def own_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PARITY)
    (tmp_path / "open.csv").write_text("\n".join(["prompt", *PROMPTS]))
    (tmp_path / "sums.csv").write_text("prompt,answer\n1+1?,2\n2+2?,4\n")
    (tmp_path / "quiz.csv").write_text("prompt,answer\nOne?,B\nTwo?,B\nThree?,B\nFour?,C\n")


@pytest.mark.parametrize(
    ("flags", "sampling"),
    [
        ("", {"samples": 1, "temperature": 0}),
        ("--temperature 0.7", {"samples": 1, "temperature": 0.7}),
        ("--samples-per-prompt 4 --top-k 5 --top-p 0.9 --seed 3", {"samples": 4, "top_k": 5, "top_p": 0.9, "seed": 3}),
    ],
)
def test_scores_are_those_of_the_policys_own_responses(tiny_model, capsys, flags, sampling):
    common = "--data open.csv --reward mine.py:parity --scheme w4a8 --max-new-tokens 5"
    result = evaluate(capsys, tiny_model("qwen2"), *common.split(), *flags.split())["sets"]["open"]
    rollouts = qarl.load(tiny_model("qwen2"), "w4a8").generate(PROMPTS, max_new_tokens=5, **sampling)
    right, n = tiny.parity([rollout.text for rollout in rollouts]), sampling["samples"]
    assert result["accuracy"] == pytest.approx(fmean(right))
    assert result["interval"][0] <= result["accuracy"] <= result["interval"][1]
    assert list(result["pass_at"]) == ["1", "2", "4"][: n.bit_length()]
    assert result["length"] == fmean(len(rollout.token_ids) for rollout in rollouts)
    for k, value in result["pass_at"].items():
        draws = [draw for start in range(0, len(right), n) for draw in combinations(right[start : start + n], int(k))]
        assert value == pytest.approx(fmean(map(any, draws)))


@pytest.fixture
def says(monkeypatch):
    """Makes every response one text. The list that it gives fills with the prompts."""

    def patch(text):
        prompts, submit = [], Engine.submit

        def noted(self, request):
            if request.sample_index == 0:
                prompts.append(tiny.make_tokenizer().decode(request.prompt_ids))
            submit(self, request)

        monkeypatch.setattr(Engine, "submit", noted)
        monkeypatch.setattr(Detokenizer, "text", lambda *_: text)
        monkeypatch.setattr(Detokenizer, "raw_text", lambda *_: text)
        return prompts

    return patch


def test_the_choice_grader_scores_a_quiz_in_a_table_with_progress_apart(tiny_model, capsys, says, monkeypatch):
    says("The answer is B.")
    monkeypatch.setattr(eval_sets, "_PROGRESS_SECONDS", 0)
    flags = "--data quiz.csv --reward choice --max-new-tokens 1 --samples-per-prompt 2"
    assert main(["eval", str(tiny_model()), *flags.split()]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines()[-1].split()[:3] == ["quiz", "4", "75.0%"]
    assert "pass@2" in out
    assert "quiz: 3/4 problems" in err


def test_sets_are_scored_apart_and_arithmetic_is_its_held_out_split(tiny_model, capsys, says):
    prompts = says(r"\boxed{4}")
    flags = "--data arithmetic sums.csv --max-problems 5 --max-new-tokens 1"
    sets = evaluate(capsys, tiny_model(), *flags.split())["sets"]
    held_out = arithmetic(held_out=True)[:5]
    assert prompts[:5] == [f"u:{row['prompt']}\na:" for row in held_out]
    assert sets["arithmetic"]["accuracy"] == fmean(row["answer"] == "4" for row in held_out)
    assert (sets["sums"]["problems"], sets["sums"]["accuracy"]) == (2, 0.5)


def test_a_run_repeats_its_own_evaluation_but_never_runs_its_reward_unasked(tiny_model, tmp_path, capsys):
    (tmp_path / "train.csv").write_text("body,other\nOne?,x\nTwo?,y\n")
    run = qarl.train(
        **{"model": tiny_model(), "out": "run", "data": "train.csv", "prompt_column": "body", "eval_data": "open.csv"}
        | {"reward": "mine.py:parity", "scheme": "w4a16", "group_size": 16, "system_prompt": "Hi", "seed": 5}
        | {"steps": 1, "prompts_per_step": 1, "max_new_tokens": 4, "eval_samples": 16, "eval_temperature": 0.5}
    )
    result = evaluate(capsys, "run", "--reward", "mine.py:parity")
    assert [result[name] for name in ("scheme", "samples_per_prompt", "temperature")] == ["w4a16", 16, 0.5]
    assert result["sets"]["open"]["accuracy"] == run.metrics[-1]["eval/open/accuracy"]
    result = evaluate(
        capsys, "run", *["--data", "quiz.csv", "--reward", "choice", "--scheme", "fp8", "--temperature", 0]
    )
    assert [result["scheme"], result["samples_per_prompt"], *result["sets"]] == ["fp8", 1, "quiz"]

    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{PARITY}")
    assert main(["eval", "run"]) == 2
    assert "--reward" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--data is required"),
        ("--data absent.csv", "no such file"),
        ("--data open.csv", "answer"),
        ("--data sums.csv --answer-column result", "result"),
        ("--data sums.csv --reward choice", "choice"),
        ("--data sums.csv --reward absent.py:f", "absent.py"),
        ("--data sums.csv --samples-per-prompt 0", "--samples-per-prompt"),
        ("--data sums.csv --samples-per-prompt 4 --temperature 0", "greedy"),
        ("--data sums.csv --temperature 1e-9", "--temperature"),
        ("--data sums.csv --top-p 2", "--top-p"),
        ("--data sums.csv --scheme w4a16 --group-size 64", "do not divide"),
        ("--data sums.csv --max-new-tokens 512", "positions"),
        ("--data sums.csv --max-prompt-tokens 2", "every prompt"),
        ("--data arithmetic --samples-per-prompt 60000", "at most"),
    ],
)
def test_bad_input_is_refused_before_weights_are_read(tmp_path, tiny_model, capsys, flags, message):
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "config.json").write_bytes((tiny_model() / "config.json").read_bytes())
    assert main(["eval", "model", *flags.split()]) == 2
    assert message in capsys.readouterr().err.partition("error: ")[2]
