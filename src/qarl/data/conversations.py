"""The data of `--objective sft`: whole conversations, or prompts with the responses to learn."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from qarl.data import column_names as names
from qarl.data.columns import infer_prompt
from qarl.data.messages import is_messages, read_prompt
from qarl.data.problems import make_problems
from qarl.data.rows import is_empty, unpack
from qarl.data.table import Table, lookup
from qarl.errors import QarlError
from qarl.records import Message, Problem

log = logging.getLogger(__name__)

# A worked solution is preferred to a bare answer.
_RESPONSE_NAMES = ("completion", *names.MESSAGES, "solution", "response", "output", *names.ANSWERS)


@dataclass(frozen=True)
class Conversation(Problem):
    """Its `prompt` is the one that RL reads from the same row, so both hold out the same questions."""

    completion: list[Message] = field(default_factory=list)
    """What follows the prompt. The assistant's messages in it are trained."""
    trains_prompt: bool = False
    """Whether the assistant's messages in the prompt are trained too."""
    tools: Any = None
    """The schemas of the functions that the assistant may call."""


def make_conversations(table: Table, prompt_columns: Sequence[str], response_column: str | None) -> list[Problem]:
    """Columns that are not named are inferred."""
    response_column = response_column or _infer_response(table, prompt_columns)
    conversations: list[Problem] = []
    if _holds_whole_conversations(table, response_column):
        log.info("%s: the assistant's turns in %s are trained.", table.label, response_column)
        for row, cell in zip(table.rows, table.column(response_column), strict=True):
            if whole := _whole_conversation(_as_messages(row.place, cell), row.values):
                conversations.append(whole)
    else:
        prompt_columns = prompt_columns or infer_prompt(table)
        for problem in make_problems(table, prompt_columns, response_column, need_answer=False):
            if completion := _completion(table.label, problem, response_column):
                tools = _tools(problem.columns)
                conversations.append(Conversation(problem.prompt, None, problem.columns, completion, tools=tools))

    if not conversations:
        raise QarlError(f"no row of {table.label} has a response in {response_column}. Check --response-column.")
    if num_skipped := len(table.rows) - len(conversations):
        log.warning(
            "%s: skipped %d of %d rows for lack of a prompt or response.", table.label, num_skipped, len(table.rows)
        )
    return conversations


def whole_conversation(place: str, messages: Any) -> Conversation:
    """A list of messages that was given from Python."""
    conversation = _whole_conversation(_as_messages(place, messages), {})
    if conversation is None:
        raise QarlError(
            f"{place} has nothing to train. Give a list of messages in which the assistant answers the user."
        )
    return conversation


def is_trained(message: Message) -> bool:
    """In OpenAI's format, a weight of 0 marks a turn that is only context."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _infer_response(table: Table, prompt_columns: Sequence[str]) -> str:
    taken = set(map(names.key, prompt_columns))
    for name in table.called(_RESPONSE_NAMES):
        is_only_a_prompt = names.key(name) in taken or names.core(name) in names.MESSAGES
        if not is_only_a_prompt or _holds_whole_conversations(table, name):
            return name
    # A column of any name may hold them.
    for name in [*prompt_columns, *table.called(["prompt"])]:
        if _holds_whole_conversations(table, name):
            return name
    raise table.lacks("responses to learn", "Name their column with --response-column.")


def _holds_whole_conversations(table: Table, column: str) -> bool:
    """Whether its messages begin before the assistant's turn, and go on to it."""
    for row, cell in zip(table.rows, table.column(column), strict=True):
        roles = [message["role"] for message in _as_messages(row.place, cell)]
        if "assistant" in roles[1:] and (roles[0] != "assistant" or names.core(column) in names.MESSAGES):
            return True
    return False


def _whole_conversation(messages: list[Message], row: Any) -> Conversation | None:
    """None if the assistant never answers. What follows its last message teaches nothing, and is left out."""
    roles = [message["role"] for message in messages]
    for last in reversed(range(len(messages))):
        if is_trained(messages[last]):
            if "user" not in roles[:last]:
                return None
            return Conversation(messages[:last], None, row, [messages[last]], trains_prompt=True, tools=_tools(row))
    return None


def _completion(place: str, problem: Problem, column: str) -> list[Message]:
    cell = lookup(problem.columns, column)
    if is_empty(cell):
        return []
    if is_messages(cell):
        messages = _as_messages(place, cell)
        return messages if any(map(is_trained, messages)) else []
    if isinstance(cell, list | dict):
        raise QarlError(
            f"{place}: a response is text or a list of messages, but {column} holds {cell!r:.80}. "
            "Name another with --response-column COLUMN or COLUMN.FIELD."
        )
    # A number is written as an answer is, so the index of an option becomes its letter.
    text = cell if isinstance(cell, str) else problem.answer
    return [{"role": "assistant", "content": text}] if text else []


def _as_messages(place: str, cell: Any) -> list[Message]:
    """Empty for a cell that holds anything else."""
    if not is_messages(cell):
        return []
    messages = read_prompt(place, cell)
    assert isinstance(messages, list)
    for message in messages:
        if calls := unpack(message.pop("tool_calls", None)):
            message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return messages


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's format holds a call's arguments as JSON text. Chat templates expect a dict."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return call
    return call | {"function": function | {"arguments": unpack(function.get("arguments", {}))}}


def _tools(row: Any) -> Any:
    return unpack(lookup(row, "tools")) or None
