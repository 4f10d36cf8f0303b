"""The names that data sets give their columns.

In each ranking, an earlier group wins over a later one.
"""

import re
import unicodedata
from functools import lru_cache

MESSAGES = ("messages", "conversation", "conversations", "chat")
QUESTIONS = ("question", "problem", "query", "instruction", "input", "question_stem")
VAGUE_PROMPTS = ("text", "task", "exercise", "q")
RARE_PROMPTS = ("qa.question", "ctx", "quiz")
PROMPT_RANKING = (("prompt",), ("question.stem",), QUESTIONS, MESSAGES, VAGUE_PROMPTS, RARE_PROMPTS)

# What a question is about, in the order in which it goes before the question.
# FinQA has `pre_text` and `post_text`.
PASSAGES = ("context", "passage", "article", "story", "paragraph", "body")
TABLES = ("table_title", "table_caption", "table", "tables", "table_markdown", "table_html", "table_csv")
CONTEXTS = ("pre", *PASSAGES, "paragraphs", "passages", "contexts", *TABLES, "post")

ANSWERS = (
    "answer",
    "ground_truth",
    "groundtruth",
    "target",
    "answer_key",
    "correct_answer",
    "expected_answer",
    "reference_answer",
    "gold_answer",
    "gt_answer",
    "golden_answer",
    "ground_truth_answer",
)
ANSWER_RANKING = (
    ("reward_model.ground_truth",),
    ("final_answer",),
    ANSWERS,
    ("solution", "gold", "gt", "ans", "reference", "expected", "expected_output", "result"),
    ("output", "response", "completion"),
)
CHOICE_ANSWERS = ("answer_index", "answer_idx", "correct", "correct_option", "correct_choice")
OPTIONS = ("choices", "options", "answer_choices", "endings", "question.choices")

_FILLERS = {"text", "statement", "string", "str", "value", "the", "math", "word", "user", "field", "column", "content"}
_PLURALS = {"prompts", "questions", "problems", "inputs", "answers", "targets", "solutions", "outputs"}
UNITS = re.compile(r"\([^()]*\)|\[[^][]*\]")
"""What a name holds in brackets, as in `Answer (cm)`."""
_CAMEL_CASE_GAP = re.compile(r"(?<=[a-z])(?=[A-Z])")


@lru_cache(maxsize=4096)
def key(name: str) -> str:
    """A name without its styling: `Final Answer (cm)`, `finalAnswer` and `final_answers` are `final_answer`."""
    normalized = unicodedata.normalize("NFKC", name[:200])
    without_units = UNITS.sub(" ", normalized)
    spaced = _CAMEL_CASE_GAP.sub(" ", without_units)
    words = re.findall(r"[^\W_]+", spaced.casefold())
    singulars = [word[:-1] if word in _PLURALS else word for word in words]
    return "_".join(singulars) or without_units


@lru_cache(maxsize=4096)
def core(name: str) -> str:
    """A name's key without words that add nothing: `Question text` is `question`."""
    words = [word for word in key(name).split("_") if word not in _FILLERS]
    return "_".join(words) or key(name)


def numbered_name(index: int) -> str:
    """The name of a column that has no header."""
    return f"column {index + 1}"


def is_prompt_name(name: str) -> bool:
    return any(core(name) in group for group in PROMPT_RANKING)


def is_answer_name(name: str) -> bool:
    return any(core(name) in group for group in (*ANSWER_RANKING, CHOICE_ANSWERS, ("label", "a")))
