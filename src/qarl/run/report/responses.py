"""The responses that the page holds: a sample from some steps, and from the first and last evaluation."""

import json
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any

from qarl.run import files
from qarl.run.logs import Logs, Row, read_rows
from qarl.run.report.curves import is_number

MAX_STEPS = 12
MAX_SAMPLE_RESPONSES = 128
MAX_SAMPLE_CHARACTERS = 140_000
MAX_RESPONSE_CHARACTERS = 4000
MAX_PROMPT_CHARACTERS = 2000
MAX_SPANS = 50
MAX_TURNS = 40
MAX_TURN_CHARACTERS = 1000

Piece = tuple[str, str]
"""Some text, and how it is marked: as a kind of error, as a "gap", or not at all."""


def describe_responses(folder: Path, reward_is_verdict: bool) -> list[dict[str, Any]]:
    """With `reward_is_verdict`, a row that does not say whether it is correct is judged by its reward."""
    samples = []
    training = Logs(folder).rollout_files()
    for step in _evenly_spaced(list(training), MAX_STEPS):
        rows = list(read_rows(training[step]))
        for row in rows:
            if reward_is_verdict and is_number(row.get("reward")):
                row.setdefault("correct", row["reward"] >= 1)
        file = training[step].relative_to(folder)
        samples.append({"step": step, "set": None, "file": str(file), **_sample(rows)})

    evaluations = files.numbered(folder / "evaluations", ".jsonl")
    for step in _evenly_spaced(list(evaluations), 2):
        by_set = defaultdict(list)
        for row in read_rows(evaluations[step]):
            by_set[str(row.get("set"))].append(row)
        file = evaluations[step].relative_to(folder)
        for name, rows in by_set.items():
            samples.append({"step": step, "set": name, "file": str(file), **_sample(rows)})
    return samples


def _evenly_spaced(steps: list[int], count: int) -> list[int]:
    """At most `count` of the steps, the first and the last among them."""
    if len(steps) <= count:
        return steps
    return [steps[index * (len(steps) - 1) // (count - 1)] for index in range(count)]


def _tags(row: Row) -> list[str]:
    """The page's filters that a response passes. The Show menu in page.html has the same names."""
    reward = row.get("reward")
    advantage = row.get("advantage") or 0
    passes = {
        "all": True,
        "wrong": row.get("correct") is False,
        "right": row.get("correct") is True,
        "unpaid": reward is None or reward <= 0,
        "errors": bool(row.get("errors")),
        "truncated": row.get("finished") is False,
        "above": advantage > 0,
        "below": advantage < 0,
    }
    return [tag for tag in passes if passes[tag]]


def _sample(rows: list[Row]) -> dict[str, Any]:
    """As many of the rows as fit, by prompt, and how many of all the rows pass each filter."""
    counts: Counter[str] = Counter()
    firsts = set()
    for index, row in enumerate(rows):
        for tag in _tags(row):
            if not counts[tag]:
                firsts.add(index)
            counts[tag] += 1

    # Every filter gets a response to show. Error spans come next, since they are rare and are what a reader looks for.
    by_priority = sorted(range(len(rows)), key=lambda index: (index not in firsts, not rows[index].get("errors")))
    groups: dict[str, dict[str, Any]] = {}
    characters = 0
    for index in by_priority[:MAX_SAMPLE_RESPONSES]:
        row = rows[index]
        key = str(row.get("group"))
        if key not in groups:
            groups[key] = _group(row)
            characters += _size(groups[key])
        response = _response(row)
        groups[key]["responses"].append(response)
        characters += _size(response)
        if characters >= MAX_SAMPLE_CHARACTERS:
            break
    return {"counts": counts, "groups": list(groups.values())}


def _size(value: Any) -> int:
    return len(json.dumps(value, ensure_ascii=False))


def _group(row: Row) -> dict[str, Any]:
    prompt = row.get("prompt")
    if isinstance(prompt, list):
        prompt = "\n".join(f"{message.get('role')}: {message.get('content')}" for message in prompt)
    answer = row.get("answer")
    return {
        "prompt": _clip(str(prompt)),
        "answer": None if answer is None else _clip(str(answer)),
        "responses": [],
    }


def _response(row: Row) -> dict[str, Any]:
    errors = row.get("errors") or []
    extras = row.get("extras") or {}
    return {
        "reward": row.get("reward"),
        "advantage": row.get("advantage"),
        "tokens": row.get("tokens"),
        "scores": row.get("scores") or {},
        "extras": _clip("\n".join(f"{name}: {value}" for name, value in extras.items())),
        "tags": _tags(row),
        "errors": sorted({error["kind"] for error in errors}),
        "pieces": cut_into_pieces(row.get("response") or "", errors[:MAX_SPANS], MAX_RESPONSE_CHARACTERS),
        "turns": _turns(row),
        "failure": _clip(row.get("failure") or ""),
    }


def _turns(row: Row) -> list[tuple[str, list[Piece]]]:
    """An episode's messages and calls, each with a label. Empty for a single turn."""
    messages = row.get("messages") or []
    prompt_length = row.get("prompt_messages") or 0
    turns = []
    # The group shows the data's prompt, but an environment may have added to it.
    for message in messages[:prompt_length]:
        if message["role"] != "system" and message["content"] not in _contents(row.get("prompt")):
            turns.append((message["role"], message["content"]))
    for message in messages[prompt_length:]:
        if thinking := message.get("reasoning_content"):
            turns.append(("thinking", thinking))
        if message.get("content") or not message.get("tool_calls"):
            turns.append(("result" if message["role"] == "tool" else message["role"], message.get("content") or ""))
        for call in message.get("tool_calls") or []:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            turns.append(("call", f"{call['function']['name']}({arguments})"))
    if len(turns) > MAX_TURNS:
        turns[MAX_TURNS // 2 : -MAX_TURNS // 2] = [("…", f"[{len(turns) - MAX_TURNS:,} messages left out]")]

    shown = []
    for label, text in turns:
        # Errors were looked for in the last turn, which is the row's response.
        errors = row.get("errors") if (label, text) == ("assistant", row.get("response")) else None
        shown.append((label, cut_into_pieces(text, (errors or [])[:MAX_SPANS], MAX_TURN_CHARACTERS)))
    return shown


def _contents(prompt: Any) -> list[Any]:
    return [message.get("content") for message in prompt] if isinstance(prompt, list) else [prompt]


def _clip(text: str) -> str:
    pieces = cut_into_pieces(text, [], MAX_PROMPT_CHARACTERS)
    return "".join(piece for piece, _ in pieces)


def cut_into_pieces(text: str, spans: list[dict[str, Any]], limit: int) -> list[Piece]:
    """Cut `text` at the edges of its error spans, and leave out its middle if it is longer than `limit`.

    This is not left to the page, because offsets count characters and JavaScript counts UTF-16 units.
    """
    gap = range(limit // 2, len(text) - limit // 2)
    cuts = {0, len(text)}
    if gap:
        cuts |= {gap.start, gap.stop}
    for span in spans:
        for edge in (span["start"], span["end"]):
            if 0 <= edge <= len(text) and edge not in gap:
                cuts.add(edge)

    pieces = []
    for start, end in pairwise(sorted(cuts)):
        if start in gap:
            pieces.append((f" [{len(gap):,} characters left out] ", "gap"))
        else:
            pieces.append((text[start:end], _kind_at(start, spans)))
    return pieces


def _kind_at(position: int, spans: list[dict[str, Any]]) -> str:
    for span in spans:
        if span["start"] <= position < span["end"]:
            return span["kind"]
    return ""
