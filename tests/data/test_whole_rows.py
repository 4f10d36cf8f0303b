"""Nothing that a problem needs is dropped or misread without a word, in the layouts of public sets."""

import logging
from collections import Counter

import numpy as np
import pytest

from qarl.data.loading import load_training
from qarl.data.settings import DataSettings
from qarl.errors import QarlError


def load(*rows, need_answer=True, resuming=False, **settings):
    return load_training(DataSettings(data=list(rows), **settings), need_answer, resuming=resuming)


def read(*rows, **settings):
    return [(problem.prompt, problem.answer) for problem in load(*rows, **settings)]


GRID = [["Shop", "Plums"], ["A", 14]]


@pytest.mark.parametrize(
    ("columns", "before"),
    [
        ({"table": "Shop | Plums\nA | 14", "table_title": "Sold", "choices": None}, "Sold\nShop | Plums\nA | 14"),
        ({"post_text": ["So."], "table": GRID, "pre_text": ["One.", "Two."]}, "One.\nTwo.\nShop | Plums\nA | 14\nSo."),
        ({"table": {"header": GRID[0], "rows": GRID[1:]}}, "header: Shop | Plums\nrows: A | 14"),
        ({"Table": [{"Shop": "A", "Plums": 14}]}, "Shop | Plums\nA | 14"),
    ],
)
def test_a_table_goes_before_its_question(columns, before):
    problems = load({"question": "How many?", "answer": 14} | columns)
    assert problems.problems[0].prompt == f"{before}\nHow many?"
    assert "now part of the prompt" in problems.new_readings[0]


def test_a_question_and_answer_inside_one_struct_are_found():
    row = {"table": GRID, "qa": {"question": "How many?", "answer": "14"}}
    assert read(row) == [("Shop | Plums\nA | 14\nHow many?", "14")]


def test_unused_columns_are_listed_and_those_with_long_text_warned_of(caplog):
    caplog.set_level(logging.INFO)
    long = "The shop opens at nine in the morning and closes at five in the afternoon."
    row = {"id": 7, "question": "When?", "notes": long, "solution": long, "meta": {"key": 9, "hint": long}}
    load(row, answer_column="meta.key")
    assert "Prompt: question (text). Answer: meta.key. Unused: id, notes, solution, meta.hint." in caplog.text
    assert "left out of the prompt: notes, meta.hint." in caplog.text
    caplog.clear()
    load({"prompt": f"Solve: {long}", "question": long, "answer": 9})
    assert "left out" not in caplog.text


@pytest.mark.parametrize(
    "wrong",
    [
        {"distractor1": "x", "distractor2": "y", "distractor3": "z"},
        {"Incorrect Answer 1": "x\n", "Incorrect Answer 2": "y", "Incorrect Answer 3": "z"},
        {"incorrect_answers": ["x", "y", "z", "right"]},
    ],
)
def test_distractors_become_options_in_an_order_that_the_row_alone_decides(wrong):
    rows = [{"question": f"Q{number}?", "correct_answer": "right"} | wrong for number in range(80)]
    problems = read(*rows)
    for prompt, answer in problems:
        options = dict(line.split(". ") for line in prompt.split("\n")[1:])
        assert sorted(options.values()) == ["right", "x", "y", "z"]
        assert options[answer] == "right"
    counts = Counter(answer for _, answer in problems)
    assert all(counts[letter] >= 10 for letter in "ABCD")
    assert read(*rows[::-1]) == problems[::-1]


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("A. $2a + b$ B. $2(a + b)$ C. $a$", ["$2a + b$", "$2(a + b)$", "$a$"]),
        ("a ) 2 ( a + b ) , b ) 3 , c ) none", ["2 ( a + b )", "3", "none"]),
        ("(A) f (a) (B) vitamin C. only (C) both (A) and (B)", ["f (a)", "vitamin C. only", "both (A) and (B)"]),
        ("A)21,B)22,C)23", ["21", "22", "23"]),
        ("(A)f(a)(B)2.5(C)x", ["f(a)", "2.5", "x"]),
        ("['x' \"y's\"\n 'z']", ["x", "y's", "z"]),
    ],
)
def test_options_in_one_cell_are_told_from_the_letters_inside_them(cell, options):
    problems = load({"question": "Q?", "options": cell, "answer": "b"})
    assert [(each.prompt, each.answer) for each in problems] == [("Q?\nA. {}\nB. {}\nC. {}".format(*options), "B")]
    assert problems.new_readings


@pytest.mark.parametrize("others", [[], [{"question": "R?", "options": ["x", "y"], "answer": "B"}]])
@pytest.mark.parametrize("cell", ["red; green; blue", "1) red 2) green", "A) red C) green D) blue"])
def test_options_that_cannot_be_told_apart_stay_in_the_prompt(caplog, cell, others):
    assert read({"question": "Q?", "options": cell, "answer": "A"}, *others)[0] == (f"Q?\n{cell}", "A")
    assert "row 1: the options cannot be told apart" in caplog.text


@pytest.mark.parametrize(
    ("one", "several"),
    [
        *(("B", text) for text in ("AD", "da", "A, D", "A D", "A and D", "(A)(D)", "['A', 'D']")),
        (["B"], ["D", "A"]),
        ([1], [0, 3]),
        ("2", "1,4"),
        (["green"], ["red", "pale pink"]),
    ],
)
def test_several_right_options_are_their_sorted_letters(one, several):
    row = {"question": "Q?", "options": ["red", "green", "blue", "pale pink"]}
    problems = load(row | {"label": one}, row | {"label": several})
    assert [problem.answer for problem in problems] == ["B", "AD"]
    assert problems.new_readings


def test_several_right_options_are_found_in_a_column_for_each():
    assert read({"question": "Q?", "A": 1, "B": 2, "C": 3, "answer": "AC"}) == [("Q?\nA. 1\nB. 2\nC. 3", "AC")]


def test_an_options_text_is_not_read_as_several_letters():
    assert read({"question": "Which side?", "options": ["AC", "BC", "AB"], "answer": "AB"})[0][1] == "C"


@pytest.mark.parametrize(
    ("cells", "answers"),
    [
        (["['$3$,$4$']", "7"], ["3, 4", "7"]),
        (['["x", "y"]', "['x' 'y']"], ["x, y", "x, y"]),
        (["[5]", "[1, 2]"], ["5", "1, 2"]),
        (["[0, 1]", "[1, 2]", "[a, b]"], ["[0, 1]", "[1, 2]", "[a, b]"]),
    ],
)
def test_a_list_that_is_spelled_out_is_read_as_the_list_but_an_interval_is_not(cells, answers):
    problems = load(*({"question": "Q?", "answer": cell} for cell in cells))
    assert [problem.answer for problem in problems] == answers
    assert bool(problems.new_readings) == (cells != answers)


COUNTDOWN = {"prompt": "Make 24 from 3, 5 and 9."}
KNIGHTS = {"prompt": "Ann says that Bo lies. Who is a knight?"}


@pytest.mark.parametrize(
    "row",
    [
        COUNTDOWN | {"reward_model": {"ground_truth": {"numbers": [3, 5, 9], "target": 24}}},
        COUNTDOWN | {"answer": '{"nums": [3, 5, 9], "target": 24}'},
        COUNTDOWN | {"nums": [3, 5, 9], "target": 24},
        KNIGHTS | {"ground_truth": {"names": ["Ann", "Bo"], "solution": [True, False]}},
        KNIGHTS | {"ground_truth": {"statements": "(('lying', 1),)", "solution_text_format": "(1) Ann is a knight"}},
    ],
)
def test_a_puzzle_needs_a_reward_of_its_own_which_gets_the_whole_row(row):
    with pytest.raises(QarlError, match="a reward of its own"):
        load(row)
    assert load(row, need_answer=False).problems[0].columns == row


def test_a_run_that_was_started_on_puzzles_can_resume_with_a_warning(caplog):
    row = COUNTDOWN | {"answer": {"numbers": [3, 5, 9], "target": 24}}
    assert read(row, resuming=True) == read(row, answer_column="answer.target") == [(row["prompt"], "24")]
    assert caplog.text.count("a reward of its own") == 1


@pytest.mark.parametrize(
    "struct",
    [
        {"target": 9, "question": "Which is larger, 3 or 9?"},
        {"text": ["9"], "answer_start": [22]},
        {"answer": 9, "evidence": "3 or 9"},
        {"value": 9, "aliases": ["nine", "IX"]},
    ],
)
def test_a_struct_that_holds_a_real_answer_is_no_puzzle(struct):
    assert read({"question": "Which is larger, 3 or 9?", "answer": struct})[0][1] == "9"


def test_a_table_without_a_header_may_hold_options_and_a_letter(tmp_path):
    path = tmp_path / "quiz.csv"
    path.write_text('"Add 2 and 2, please.",3,4,5,B\nWhich is a gas?,iron,None,neon,C\n')
    problems = [(problem.prompt, problem.answer) for problem in load_training(DataSettings(data=path))]
    assert problems == [
        ("Add 2 and 2, please.\nA. 3\nB. 4\nC. 5", "B"),
        ("Which is a gas?\nA. iron\nB. None\nC. neon", "C"),
    ]


def test_options_in_a_struct_of_arrays_are_read_as_pandas_saves_them():
    cell = str({"text": np.array(["ice", "it's [hot]"], dtype=object), "label": np.array([1, 2])})
    assert read({"question": "Q?", "choices": cell, "answerKey": "2"}) == [("Q?\nA. ice\nB. it's [hot]", "B")]


@pytest.mark.parametrize(
    ("columns", "wrong"),
    [
        ({"Correct Answers": "No; Never", "Incorrect Answers": "Yes; Often"}, ["Often", "Yes"]),
        ({"correct_answers": ["No", "Never"], "incorrect_answers": ["Yes", "Often"]}, ["Often", "Yes"]),
        ({"Best Incorrect Answer": "Yes", "Correct Answers": "No; Never", "Incorrect Answers": "Yes; Often"}, ["Yes"]),
    ],
)
def test_of_many_right_wordings_the_best_is_the_option(columns, wrong):
    [(prompt, answer)] = read({"Question": "Q?", "Best Answer": "No"} | columns)
    options = dict(line.split(". ") for line in prompt.split("\n")[1:])
    assert options.pop(answer) == "No"
    assert sorted(options.values()) == wrong


def test_alternative_answers_are_not_joined_without_a_word(caplog):
    spans = {"text": ["1990", "in 1990"], "answer_start": [3, 0]}
    for cell in (spans, str(spans)):
        problems = load({"question": "When?", "answers": cell})
        assert problems.problems[0].answer == "1990" and problems.new_readings
    load({"question": "Roots?", "answer": [r"\sqrt{2}", "3"]})
    assert not caplog.text
    load({"question": "Who?", "answer": ["Ann Lee", "Lee"]})
    assert "must give all of: Ann Lee, Lee" in caplog.text


def test_a_sentence_to_complete_is_a_prompt():
    row = {"ctx_a": "He sits.", "ctx": "He sits. He", "endings": ["flies.", "eats."], "label": 0}
    assert read(row) == [("He sits. He\nA. flies.\nB. eats.", "A")]
