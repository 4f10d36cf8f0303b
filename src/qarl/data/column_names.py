"""The names that data sets give their columns. In each ranking, an earlier group wins over a later one."""

import re
import unicodedata
from functools import lru_cache

MESSAGES = ("messages", "conversation", "conversations", "chat")
QUESTIONS = ("question", "problem", "query", "instruction", "input", "question_stem")
VAGUE_PROMPTS = ("text", "task", "exercise", "q")
PROMPT_RANKING = (("prompt",), ("question.stem",), QUESTIONS, MESSAGES, VAGUE_PROMPTS)
CONTEXTS = ("context", "passage", "article", "story", "paragraph", "body")

ANSWERS = (
    *("answer", "ground_truth", "groundtruth", "target", "answer_key", "correct_answer", "expected_answer"),
    *("reference_answer", "gold_answer", "gt_answer", "golden_answer", "ground_truth_answer"),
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


@lru_cache(maxsize=4096)
def key(name: str) -> str:
    """A name without its styling: `Final Answer (cm)`, `finalAnswer` and `final_answers` are `final_answer`."""
    name = re.sub(r"\([^()]*\)|\[[^][]*\]", " ", unicodedata.normalize("NFKC", name[:200]))
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return "_".join(word[:-1] if word in _PLURALS else word for word in words) or name


@lru_cache(maxsize=4096)
def core(name: str) -> str:
    """A name's key without words that add nothing: `Question text` is `question`."""
    return "_".join(word for word in key(name).split("_") if word not in _FILLERS) or key(name)


def is_prompt_name(name: str) -> bool:
    return any(core(name) in group for group in PROMPT_RANKING)


def is_answer_name(name: str) -> bool:
    return any(core(name) in group for group in (*ANSWER_RANKING, CHOICE_ANSWERS, ("label", "a")))
