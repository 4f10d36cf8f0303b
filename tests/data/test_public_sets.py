"""Each public set loads with no flags. The oracles read the columns by name."""

import json

import pyarrow.parquet
import pytest

from qarl.data.loading import load_evaluation, load_training
from qarl.data.overlap import warn_of_overlap
from qarl.data.settings import DataSettings


def squeezed(text):
    return "".join(text.replace("$", "").split()).removesuffix(".")


SETS = {
    "gsm8k/train.jsonl": (["question"], lambda row, got: row["answer"].split("#### ")[1].replace(",", "") == got),
    "math500/test.jsonl": (["problem"], lambda row, got: row["answer"] == got),
    "aime24/test.jsonl": (["problem"], lambda row, got: row["answer"] == got),
    "aime25/test.jsonl": (["problem"], lambda row, got: row["answer"] == got),
    "amc23/test.jsonl": (["problem"], lambda row, got: row["answer"] == int(got)),
    "minerva_math/test.jsonl": (
        ["problem"],
        lambda row, got: (
            squeezed(f"\\boxed{{{got}}}") in squeezed(row["solution"]) and got.count("{") == got.count("}")
        ),
    ),
    "olympiadbench/test.jsonl": (["question"], lambda row, got: squeezed(row["final_answer"][0]) == squeezed(got)),
    "svamp/SVAMP.json": (["Body", "Question"], lambda row, got: row["Answer"] == float(got)),
    **{
        f"mawps/{name}.jsonl": (["input"], lambda row, got: float(row["target"]) == float(got))
        for name in ("addsub", "multiarith", "singleop")
    },
}


@pytest.mark.parametrize("name", SETS)
def test_a_public_set_has_its_whole_problems_and_right_answers(public_data, name):
    columns, is_right = SETS[name]
    text = (public_data / name).read_text(encoding="utf-8")
    rows = json.loads(text) if name.endswith(".json") else [json.loads(line) for line in text.strip().split("\n")]
    problems = load_training(DataSettings(data=public_data / name))
    assert problems.new_readings == []
    for row, problem in zip(rows, problems, strict=True):
        assert all(row[column].strip() in problem.prompt for column in columns)
        assert is_right(row, problem.answer)
        assert problem.columns == row


def test_verls_layout_is_read_without_its_empty_answers(public_data):
    path = public_data / "verl/math_train.parquet"
    rows = pyarrow.parquet.read_table(path).to_pylist()
    expected = [(row["prompt"], row["reward_model"]["ground_truth"]["target"].strip()) for row in rows]
    problems = load_training(DataSettings(data=path))
    assert [(problem.prompt, problem.answer) for problem in problems] == [pair for pair in expected if pair[1]]
    assert len(problems) == 7496


def test_a_set_is_recognised_in_verls_conversion_of_it(public_data):
    evaluated = [public_data / "gsm8k/test.jsonl", public_data / "svamp/SVAMP.json"]
    settings = DataSettings(data=public_data / "verl/gsm8k_test.parquet", eval_data=evaluated)
    training, evaluation = load_training(settings), load_evaluation(settings)
    assert [problem.answer for problem in training] == [problem.answer for problem in evaluation["gsm8k-test"]]
    assert warn_of_overlap(training, evaluation) == {"gsm8k-test": 1319, "SVAMP": 0}
