"""Columns, final answers and options are inferred for each kind of layout."""

import json
import logging

import pytest

from qarl.data.loading import load_training
from qarl.data.settings import DataSettings
from qarl.errors import QarlError

USER = {"role": "user", "content": "Q?"}
PROSE = "We add the two numbers and then we take away one from what is left over there."


def read(*rows, need_answer=True, **settings):
    problems = load_training(DataSettings(data=list(rows), **settings), need_answer)
    return [(problem.prompt, problem.answer) for problem in problems]


@pytest.mark.parametrize(
    ("reference", "answer"),
    [
        ("Work.\n#### 1,200", "1200"),
        ("Work.\n#### 1,2", "1,2"),
        ("#### Step 1\nSo $\\boxed{2}$, or rather $\\boxed{\\frac{1}{\\{2}}$.", "\\frac{1}{\\{2}"),
        ("Thus $\\boxed 9$.", "9"),
        ("Work.\nThe answer is: 3.5.", "3.5"),
        ("<think>Hm.</think><answer> 4 </answer>", "4"),
        (" 025 ", "025"),
        ("1/2", "1/2"),
        ("\\$32,\\!348", "\\$32,\\!348"),
        ("$5", "$5"),
        ("[1, 2]", "[1, 2]"),
        (0, "0"),
        (False, "False"),
        (27.0, "27"),
        (0.6666666667, "0.6666666667"),
        (4.5e20, "450000000000000000000"),
        (["$\\frac{1}{2}$."], "\\frac{1}{2}"),
        (["$100$,$200$"], "100, 200"),
        (["\\(x\\)", 2], "x, 2"),
        ({"solution": "No box.", "target": "7"}, "7"),
    ],
)
def test_the_final_answer_is_taken_from_its_reference(reference, answer):
    assert read({"question": "Q?", "answer": reference}) == [("Q?", answer)]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"input": "Q?", "target": 1}, "Q?"),
        ({"problem": "Q?", "question": "Q?", "solution": "\\boxed{2}", "answer": 1}, "Q?"),
        ({"problem": "Q?", "solution": "So \\boxed{1}.", "answer": None, "answer_type": "int"}, "Q?"),
        ({"question_id": 5, "problemStatement": "Q?", "answer": PROSE, "Final Answer": 1}, "Q?"),
        ({"Body": "Facts", "Question": "Q?", "Answer": 1}, "Facts\nQ?"),
        ({"question": "Facts. Q?", "context": "Facts.", "answer": 1}, "Facts. Q?"),
        ({"input": "Facts", "instruction": "Q?", "output": 1}, "Q?\nFacts"),
        ({"Q": "Q?", "A": 1}, "Q?"),
        ({"prompt": "Solve: Q?", "question": "Q?", "label": 1}, "Solve: Q?"),
        ({"prompt": [USER], "reward_model": {"ground_truth": "1"}, "answer": 2}, [USER]),
        ({"prompt": [USER | {"name": None}], "reward_model": {"ground_truth": {"target": "1"}}}, [USER]),
        ({"prompt": json.dumps([USER]), "solution": "$1$"}, [USER]),
        ({"prompt": str([USER]), "reward_model": str({"ground_truth": "1"})}, [USER]),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q?"}]}], "answer": 1}, [USER]),
        ({"conversations": [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "#### 1"}]}, [USER]),
        ({"messages": [USER, {"role": "assistant", "content": "It is one."}], "answer": 1}, [USER]),
    ],
)
def test_a_layout_is_read_with_no_flags(row, prompt):
    assert read(row) == [(prompt, "1")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": 1, "text": "Q?", "label": 1}], r"no answer column \(it has: id, text, label\).*--answer-column"),
        ([{"foo": "Q?", "answer": 1}], r"no prompt column \(it has: foo, answer\).*--prompt-column"),
        ([{"question": "Q?", "problem": "R?", "answer": 1}], "question, problem.*--prompt-column"),
        ([{"prompt": "Solve.", "question": q, "answer": 1} for q in "xy"], "prompt, question.*--prompt-column"),
        ([{"question": "Q?", "answer": 1, "target": 2}], "answer, target.*--answer-column"),
        ([{"question": "Q?", "answer": {"x": 1, "y": 2}}], r"\(x, y\).*COLUMN.FIELD"),
        ([{"question": {"en": "Q?"}, "answer": 1}], "row 1: .*COLUMN.FIELD"),
        ([{"prompt": [{"role": "user", "content": [{"type": "image"}]}], "answer": 1}], "text only"),
        ([{"question": "Q?", "choices": ["x", "y"], "answer": a} for a in "AC"], "row 2: .*none of the row's options"),
        ([{"question": "Q?", "answer": ""}, {"question": "", "answer": 1}], "every row"),
    ],
)
def test_a_doubt_is_refused_and_the_candidates_named(rows, message):
    with pytest.raises(QarlError, match=message):
        read(*rows)


def test_named_columns_are_joined_in_the_order_given():
    row = {"a": "first", "b": "second", "question": "other", "meta": {"Key": 3}}
    assert read(row, prompt_column=["B", "a"], answer_column="meta.key") == [("second\nfirst", "3")]
    with pytest.raises(QarlError, match=r"no column c .*--prompt-column"):
        read(row, prompt_column="c")


def test_repeats_are_kept_and_empty_rows_skipped_and_both_counted(caplog):
    caplog.set_level(logging.INFO)
    good = {"question": "Q?", "answer": 1}
    empty = [{"question": " ", "answer": 1}, {"question": "Q?", "answer": float("nan")}, {"question": "Q?"}]
    assert read(good, *empty, good) == [("Q?", "1")] * 2
    assert "1 row with an empty prompt (row 2)" in caplog.text
    assert "2 rows with an empty answer (row 3; row 4)" in caplog.text
    assert "2 problems, 1 repeated and kept, 3 skipped. Prompt: question (text). Answer: answer." in caplog.text


@pytest.mark.parametrize("empty", [None, "\n", [], {}, [{"role": "system", "content": "Be brief."}]])
def test_an_empty_prompt_of_any_type_is_skipped(empty):
    assert read({"prompt": empty, "answer": 1}, {"prompt": [USER], "answer": 2}) == [([USER], "2")]


def test_a_worked_solution_that_marks_nothing_is_no_answer(caplog):
    rows = [{"problem": "Q?", "solution": text} for text in ("\\boxed{1}", "So \\boxed{}.", PROSE, "5")]
    assert read(*rows) == [("Q?", "1"), ("Q?", "5")]
    read(rows[2])
    assert "look like worked solutions" in caplog.text


def test_a_users_reward_needs_no_answer_and_gets_the_whole_row():
    rows = [{"prompt": "Q?", "tests": [{"in": 1, "out": [2.5]}], "answer": answer} for answer in (None, "1")]
    problems = load_training(DataSettings(data=rows), need_answer=False).problems
    assert [(problem.answer, problem.columns) for problem in problems] == [(None, rows[0]), ("1", rows[1])]
    assert read({"prompt": "Q?"}, need_answer=False) == [("Q?", None)]


COLOURS = ["red", "green", "blue"]


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": COLOURS, "answer": 2},
        {"choices": COLOURS, "answer": 3},
        {"choices": COLOURS, "label": "2"},
        {"choices": COLOURS, "answer": "Blue"},
        {"choices": str(COLOURS), "answer": "(c)"},
        {"options": COLOURS, "answer": "C", "answer_index": 2},
        {"options": ["A)red", "B)green", "C)blue"], "correct": "C"},
        {"options": "a ) red , b ) green , c ) blue", "correct": "c"},
        {"options": {"A": "red", "B": "green", "C": "blue", "D": None}, "answer": "C. blue"},
        {"choices": {"text": COLOURS, "label": ["A", "B", "C"]}, "answerKey": "C"},
        {"choices": {"text": COLOURS, "label": ["1", "2", "3"]}, "answerKey": "3"},
        {"question": {"stem": "Sky?", "choices": [{"text": text} for text in COLOURS]}, "answerKey": "C"},
        {"question": "Sky?\nA. red\nB. green\nC. blue", "choices": COLOURS, "answer": "C"},
        {"A": "red", "B": "green", "C": "blue", "Answer": "C"},
        {"Option 1": "red", "Option 2": "green", "Option 3": "blue", "Answer": "3"},
    ],
)
def test_multiple_choice_has_lettered_options_and_a_letter_as_answer(columns):
    assert read({"question": "Sky?"} | columns) == [("Sky?\nA. red\nB. green\nC. blue", "C")]


@pytest.mark.parametrize(("answers", "letters"), [([1, 0], "BA"), ([1, 3], "AC"), (["1", "7"], "CB")])
def test_one_reading_of_numeric_answers_must_fit_every_row(answers, letters):
    rows = [{"question": "Q?", "choices": ["5", "7", "1"], "answer": answer} for answer in answers]
    assert "".join(answer for _, answer in read(*rows)) == letters


def test_positions_that_could_start_at_zero_or_one_are_pointed_out(caplog):
    read({"question": "Q?", "choices": COLOURS, "answer": 1})
    assert "could be a position from 1" in caplog.text


def test_columns_that_only_resemble_options_are_left_alone():
    row = {"question": "Q?", "a": 1, "b": 2, "c": 3, "options": {"timeout": 3}, "answer": 6}
    assert read(row) == [("Q?", "6")]
