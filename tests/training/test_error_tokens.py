import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qarl.training.error_tokens import Span, error_metrics, find_errors

ORDINARY = [
    "",
    "1/7 = 0." + "142857" * 12,
    "10^{80} = 1" + "0" * 80,
    "\\begin{pmatrix}" + "0 & 0 & 0 & 0 \\\\\n" * 8 + "\\end{pmatrix}",
    "\\frac{1}{2} \\cdot " * 10 + "1",
    "|" + "---------|" * 12 + "\n" + "=" * 100,
    "\n".join(f"Day {day}: she walks 3 miles to school and back." for day in range(30)),
    "board = [" + "None, " * 16 + "]\n" + "".join(f"    total += values[{i}]\n" for i in range(20)),
    "def area(r):\n\treturn 3.14 * r ** 2  # 面积\r\n",
    "Let Δx = 2πr with θ ∈ ℝ, aᵢ ≤ x², 5 μm, ℓmax and 𝑥 ≠ ∅. Done ✅ 👩‍🔬",
    "我们用Python计算，设x为苹果的数量，则α角为30度。",
    "これはPythonで書かれたプログラムです。人々はコーヒーを飲みます。",
    "Python으로 계산하면 答은 19입니다.",
    "Пусть x равно 5, тогда ответ: 19.",
    "الإجابة هي ١٩ باستخدام Python.",
    "उत्तर उन्नीस है। คำตอบคือสิบเก้า Η απάντηση είναι 19.",
    "NÃO, a resposta é dezenove. Größe, déjà vu, Tiếng Việt.",
    "The word for apple is 苹果 in Chinese and яблоко in Russian, and either may be used in the answer.",
    "The limit cut this character in two: \ufffd",
]
BEFORE, AFTER = "First add the two numbers together, as the question asks!", "Then report what they come to."


@pytest.mark.parametrize("text", ORDINARY, ids=range(len(ORDINARY)))
def test_ordinary_maths_code_and_languages_are_not_flagged(text):
    assert find_errors(text) == []


@pytest.mark.parametrize(
    ("unit", "copies"),
    [
        ("the ", 20),
        ("Wait, let me check that once more. ", 3),
        ("12 + 7 = 19\n", 8),
        ("好的，", 10),
        ("0", 300),
        ("\\boxed{19} ", 30),
        (
            "So the sum is 19, so the sum is 19, and the sum of both is \\(\\boxed{19}\\), as the last step shows.\n",
            4,
        ),
    ],
)
def test_a_loop_is_flagged_from_its_first_copy_to_its_last(unit, copies):
    loop = unit * copies
    assert find_errors(BEFORE + loop + AFTER) == [Span("repetition", len(BEFORE), len(BEFORE + loop))]
    assert find_errors(BEFORE + unit * 2 + AFTER) == []


@pytest.mark.parametrize("noise", ["\ufffd\ufffd", "\x00\x1b", "\ue000", "\ud800", "Ã©", "привет你好", "sum的ing"])
def test_garbled_characters_are_flagged_exactly(noise):
    start = len(BEFORE) + 1
    assert find_errors(f"{BEFORE} {noise} {AFTER}") == [Span("garbled", start, start + len(noise))]


@given(st.lists(st.tuples(st.text("ab 0=\n的я\ufffd", max_size=8), st.integers(1, 80)), max_size=5))
def test_spans_lie_in_the_text_and_do_not_overlap_their_kind(pieces):
    text = "".join(unit * copies for unit, copies in pieces)
    ends = {"repetition": -1, "garbled": -1}
    for span in find_errors(text):
        assert ends[span.kind] < span.start < span.end <= len(text)
        ends[span.kind] = span.end


def test_a_loop_is_found_at_the_end_of_a_huge_response():
    text = "".join(random.Random(0).choices("ab ", k=200_000)) + "!"
    assert find_errors(text + "again " * 50_000)[-1] == Span("repetition", len(text), len(text) + 300_000)


def test_metrics_are_shares_of_responses():
    spans = [find_errors(text) for text in ("no " * 40, "no " * 40 + "\x00 \x00", "fine", "fine")]
    assert error_metrics(spans) == {"errors/repetition": 0.5, "errors/garbled": 0.25}


@pytest.mark.parametrize("name", ["gsm8k", "math500", "aime24", "minerva_math", "olympiadbench"])
def test_public_worked_solutions_are_not_flagged(public_data, name):
    for line in (public_data / name / "test.jsonl").read_text().splitlines():
        row = json.loads(line)
        assert find_errors("".join(row.get("solution") or row["answer"])) == []
