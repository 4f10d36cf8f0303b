import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qarl.rewards.choices import grade_choice
from qarl.rewards.grade import grade
from qarl.rewards.graders import grade_math

RIGHT = [
    ("12 + 7 = 19", "19"),
    ("12+7=19.", "19"),
    ("19 = 12 + 7", "19"),
    ("19 (12 + 7)", "19"),
    ("19 - 30 = -11", "-11"),
    ("19 − 30 = −11", "-11"),
    ("12 x 7 = 84", "84"),
    ("The answer is 19.", "19"),
    ("The answer is: 19!", "19"),
    ("The answer is 19, since 19 - 7 = 12.", "19"),
    ("The answer is 19, and 5 are left.", "19"),
    ("The answer is 12 + 7 = 19.", "19"),
    ("The answer to 12 + 7 is 19.", "19"),
    ("The answer is a whole number: 19", "19"),
    ("Answer:\n1. Add 12 and 7.\n2. That gives 19.", "19"),
    ("Answer: 16 - 3 = 13. Then 13 * 2 = 26.", "26"),
    ("#### 1. Add\nWe get 19", "19"),
    ("48 / 2 = 24\n#### 72\nChecked in 2 ways.", "72"),
    ("Steps:\n- add\n- 19", "19"),
    ("答案是19。", "19"),
    ("<think>\\boxed{3}</think> It is 19.", "19"),
    ("<answer>19</answer> in 2 steps", "19"),
    ("\\boxed{3}. No. The final answer is 19.", "19"),
    ("\\boxed{3}, or rather \\boxed{19}, in 2 steps", "19"),
    ("\\boxed{19}. Once more: \\boxed{1", "19"),
    ("\\boxed 19", "19"),
    ("It could be 3, 5, 7 or 19", "19"),
    ("She had $5 and now has $19.", "19"),
    ("It costs $1,250.50 a month.", "1250.5"),
    ("So $12 + 7 = 19$ is the value of $x$.", "19"),
    ("He is a 19-year-old.", "19"),
    ("\\boxed{\\textbf{19}}", "19"),
    ("\\boxed{19 \\text{ apples}}", "19"),
    ("\\boxed{19 apples}", "19"),
    ("It is 19m.", "19"),
    ("\\boxed{x = 19}", "19"),
    ("\\boxed{1{,}000}", "1000"),
    ("It is 25%.", "25"),
    ("\\boxed{25\\%}", "0.25"),
    ("\\boxed{12}", "12 (cm)"),
    ("\\boxed{12 \\text{ cm}^2}", "12 cm^2"),
    ("\\boxed{\\sqrt{12}}", "2\\sqrt{3} (cm)"),
    ("\\boxed{90}", "90^\\circ"),
    ("\\boxed{32348}", "\\$32,\\!348"),
    ("The answer is 2/3.", "0.6666666667"),
    ("The answer is \\frac{2}{3}.", "0.6666666667"),
    ("\\boxed{\\frac23}", "0.6666666667"),
    ("\\boxed{0.666667}", "2/3"),
    ("It is 10/3 ≈ 3.33", "\\frac{10}{3}"),
    ("It is 10/3 ≈ 3.33", "3.33"),
    ("It takes 1 1/2 hours.", "1.5"),
    ("\\boxed{1\\frac{4}{5}}", "1.8"),
    ("\\boxed{4.5 \\times 10^{33}}", "4.5e33"),
    ("\\boxed{\\frac{9}{2} \\cdot 10^{33}}", "4.5e33"),
    ("About 3.89e-10 m", "3.89e-10"),
    ("\\boxed{2^{10}}", "1024"),
    ("\\boxed{0.5}", "$\\frac{1}{2}$"),
    ("\\boxed{84, 69}", "$69$,$84$"),
    ("\\boxed{84} and \\boxed{69}", "$69$,$84$"),
    ("The answers are 84 and 69.", "$69$,$84$"),
    ("So x = -2 or x = 1.", "1,-2"),
    ("\\boxed{(3,2), (1,1)}", "$(1,1), (3,2)$"),
    ("\\boxed{1+\\sqrt{19}} and \\boxed{1-\\sqrt{19}}", "1 \\pm \\sqrt{19}"),
    ("\\boxed{(-\\infty,0)\\cup\\{1\\}}", "$(-\\infty, 0) \\cup\\{1\\}$."),
    ("\\boxed{1}", "$k=1$"),
    ("The answer is 2\\sqrt{2}.", "\\sqrt{8}"),
    ("The answer is 2√2.", "\\sqrt{8}"),
    ("The answer is 2π.", "2\\pi"),
    ("The answer is (1, 2).", "(1,2)"),
    ("The answer is x^2 + 2x + 1.", "(x+1)^2"),
    ("We get $2 n + 1$.", "1+2n"),
    ("\\[\n\\frac{\\sqrt{2}}{2}\n\\]", "\\frac{1}{\\sqrt2}"),
    ("The answer is Evelyn.", "\\text{Evelyn}"),
    ("So the fastest is evelyn.", "\\text{Evelyn}"),
    ("\\boxed{200,100}", "$100$,$200$"),
    ("\\boxed{(2,251,252)}", "(2, 251, 252)"),
    ("The answer is A.", "A"),
    ("\\boxed{C}", "\\text{(C)}"),
    ("It is 72.", "48 + 24 = 72\n#### 72"),
]
WRONG = [
    ("\\boxed{1}", "1 - \\sqrt{2}"),
    ("\\boxed{1 - \\sqrt{2}}", "1"),
    ("19 - 30 = -11", "19"),
    ("19 - 30 = -11", "11"),
    ("12 + 7 = 20", "19"),
    ("12 + 7 = 20", "7"),
    ("\\boxed{12 + 7}", "19"),
    ("The answer is 12 + 7.", "19"),
    ("The answer is 19. No, the answer is 20.", "19"),
    ("It could be 19, 20, 21 or 22", "19"),
    ("The answer is 19 or 20.", "19"),
    ("\\boxed{19} \\boxed{20}", "19"),
    ("\\boxed{19, 20}", "19"),
    ("\\boxed{19, 20}", "20"),
    ("\\boxed{x > 19}", "19"),
    ("\\boxed{19x}", "19"),
    ("\\boxed{19}", "19i"),
    ("\\boxed{6}", "$6m$"),
    ("\\boxed{x + c}", "x + d"),
    ("\\boxed{52_9}", "52_8"),
    ("\\boxed{100200}", "$100$,$200$"),
    ("\\boxed{69}", "$69$,$84$"),
    ("\\boxed{(2,1)}", "(1,2)"),
    ("\\boxed{(3,4)}", "(3,4]"),
    ("\\boxed{0.67}", "0.6666666667"),
    ("\\boxed{0}", "3.89e-10"),
    ("\\boxed{\\sqrt{2} \\cdot 10^{-9}}", "0.000000003"),
    ("\\boxed{2^{-101}}", "2^{-100}"),
    ("\\boxed{4.6e33}", "4.5e33"),
    ("\\boxed{100000000000000000001}", "100000000000000000000"),
    ("\\boxed{1/0}", "1"),
    ("\\boxed{dod}", "\\text{odd}"),
    ("\\boxed{" + "9" * 5000 + "}", "9"),
]


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("response", "answer"), RIGHT)
def test_a_right_final_answer_is_accepted(response, answer):
    assert grade(response, answer) is True


@pytest.mark.parametrize(("response", "answer"), WRONG, ids=lambda text: text[:40])
def test_a_wrong_final_answer_is_rejected(response, answer):
    assert grade(response, answer) is False


@pytest.mark.parametrize("frame", ["{}", "The answer is {}.", "\\boxed{{{}}}", "So it comes to {} in all."])
@pytest.mark.parametrize(
    ("written", "plain"), [("1,000", "1000"), ("\\$5", "5"), ("025", "25"), ("27.0", "27"), ("**73**", "73")]
)
def test_the_way_a_number_is_written_does_not_matter_on_either_side(frame, written, plain):
    assert grade(frame.format(written), plain)
    assert grade(frame.format(plain), written)
    assert not grade(frame.format(written), plain + "1")


@pytest.mark.parametrize("answer", ["", " ", "$$", "\\boxed{}", None])
@pytest.mark.parametrize("response", ["", "\\boxed{}", "0", "None"])
def test_nothing_matches_an_empty_reference(response, answer):
    assert grade(response, answer) is False


@pytest.mark.parametrize("response", ["", "I do not know.", "\\boxed{}", "What is 12 + 7?", "$12 + 7$", "12 + 7 ="])
def test_a_response_without_an_answer_is_told_from_a_wrong_one(response):
    assert grade_math(response, "19") is None


@given(st.integers(-999, 999), st.integers(0, 999), st.integers(-1, 1))
def test_plain_arithmetic_is_decided_without_a_worker(a, b, error):
    assert grade_math(f"{a} - {b} = {a - b + error}", str(a - b)) is (error == 0)


@given(st.lists(st.sampled_from([*"0179٣.,-+=/^_%$(){} exπ\n", "\\frac", "\\boxed{", "answer is "]), max_size=20))
def test_any_text_gets_a_verdict_as_response_or_reference(pieces):
    text = "".join(pieces)
    assert grade_math(text, "123456") is not True
    assert grade_math("123456", text) is not True


def test_threads_give_the_same_verdicts():
    with ThreadPoolExecutor(3) as threads:
        verdicts = list(threads.map(lambda case: grade(*case), RIGHT + WRONG))
    assert verdicts == [True] * len(RIGHT) + [False] * len(WRONG)


@pytest.mark.parametrize("unit", ["\\boxed{", "{", "$", "\\(", "1", "1,", "1 + ", " ", "(", "answer is ", "\\text{a}"])
def test_a_huge_degenerate_response_is_graded(unit):
    assert grade_math(unit * 50_000 + "\nThe answer is 19.", "19") is True
    assert grade_choice(unit * 50_000 + "\nThe answer is B.", "B") is True


def test_math_500_solutions_match_their_own_answers(public_data):
    problems = rows(public_data / "math500/test.jsonl")
    assert sum(grade(row["solution"], row["answer"]) for row in problems) == 500


def test_math_500_solutions_do_not_match_unequal_answers(public_data):
    problems = rows(public_data / "math500/test.jsonl")
    others = random.Random(0).sample(problems, len(problems))
    pairs = [(row, other["answer"]) for row, other in zip(problems, others, strict=True)]
    assert [(row["answer"], a) for row, a in pairs if row["answer"] != a and grade(row["solution"], a)] == []


def test_gsm8k_solutions_match_their_own_answers_and_no_neighbour(public_data):
    for row in rows(public_data / "gsm8k/test.jsonl"):
        answer = int(row["answer"].split("####")[1].replace(",", ""))
        assert grade(row["answer"], answer)
        assert not grade(row["answer"], answer + 1)


@pytest.mark.parametrize(
    "response",
    [
        "B",
        "b",
        "(B)",
        "B. Paris",
        "B) It is not C.",
        "**B**",
        "The answer is B.",
        "The answer is (b), not C.",
        "Answer: $B$",
        "The correct option is B because A is too small.",
        "A. Rome\nB. Paris\nC. Oslo\n\nThe answer is **B**.",
        "The answer is A. No, the answer is B.",
        "\\boxed{\\text{(B)}}",
        "A river runs through it, so I choose B. I hope that helps.",
        "<think>The answer is A.</think>B",
        "答案是B。",
    ],
)
def test_the_chosen_letter_is_found(response):
    assert grade_choice(response, "B") is True
    assert grade_choice(response, "(b)") is True
    assert grade_choice(response, "A") is False


@pytest.mark.parametrize(
    "response",
    ["", "I think it is a city.", "A city.", "The answer is a city.", "The answer is A or B.", "A. Rome\nB. Paris"],
)
def test_prose_and_hedges_choose_nothing(response):
    assert grade_choice(response, "A") is None


def test_the_manuals_table_of_verdicts_is_true():
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text()
    table = re.findall(r"^\| `(.+?)` \| `(.+?)` \| (right|wrong) \|", manual, re.MULTILINE)
    assert len(table) > 10
    assert [grade(response, answer) for response, answer, _ in table] == [row[2] == "right" for row in table]
