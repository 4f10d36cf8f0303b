"""The recipe `word-problems` on MAWPS, and controls that tell better answers from shorter ones.

Each control is one greedy response to each problem, with room to finish. Its first tokens are the response that a
shorter limit would give, so it is graded at the recipe's limit too. The responses stay in build/ to be read.

A limit tighter than the recipe's does harm: at 40 tokens a second step seldom fits, so the model learns to omit it.
"""

import json
import math
import os
import random
import re
import tomllib
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path
from statistics import fmean

import qarl
from experiments.comparison import PLAIN, PLAIN_POLICY
from experiments.jobs import WORK, Job, Result, result
from experiments.measure import Row, model_of, problems, rounded, train

RECIPE = tomllib.loads((files("qarl") / "recipes" / "word-problems.toml").read_text())
RUN = "word-problems/run"
KINDS = "word-problems/kinds"
LONG = 256
SVAMP_PROBLEMS = 200
SYSTEM_PROMPTS = {
    "trained": RECIPE["system_prompt"],
    "untrained": RECIPE["system_prompt"],
    "one-sentence": "Answer in one sentence.",
    "own-prompt": None,
}
CONTROLS = [
    *((who, where) for where in ("mawps", "svamp") for who in ("trained", "untrained")),
    *((who, "mawps") for who in ("one-sentence", "own-prompt")),
]


def plan() -> Iterator[Job]:
    yield RUN, _run
    yield KINDS, _kinds
    for who, where in CONTROLS:
        if who != "trained" or result(RUN):
            yield control_name(who, where), partial(_control, who, where)


def control_name(who: str, where: str) -> str:
    return f"word-problems/{where}-{who}"


def mentions(text: str, answer: str) -> bool:
    """The lenient grader: the answer is any of the text's numbers."""
    numbers = re.findall(r"\d*\.?\d+", re.sub(r"(?<=\d),(?=\d{3})", "", text))
    return any(math.isclose(float(number), float(answer), rel_tol=1e-6) for number in numbers)


def _public(*paths: str) -> list[Path]:
    if "QARL_DATA" not in os.environ:
        raise qarl.QarlError("word-problems needs MAWPS and SVAMP. Set QARL_DATA, as docs/data.md describes.")
    return [Path(os.environ["QARL_DATA"], path) for path in paths]


def _mawps() -> list[Path]:
    return _public("mawps/addsub.jsonl", "mawps/multiarith.jsonl", "mawps/singleop.jsonl")


def _problems(where: str) -> list[Row]:
    if where == "mawps":
        return problems("held-out", _mawps())
    return random.Random(0).sample(problems(*_public("svamp/SVAMP.json")), SVAMP_PROBLEMS)


def _run() -> Result:
    return train(RUN, "word-problems", data=_mawps(), **PLAIN)


def _kinds() -> Result:
    two_steps = problems(*_public("mawps/multiarith.jsonl"))
    return {"multiarith": "".join(str(int(row in two_steps)) for row in _problems("mawps"))}


def _control(who: str, where: str) -> Result:
    from transformers import AutoTokenizer

    rows = _problems(where)
    if who == "trained" and not model_of(RUN).exists():
        _run()
    model = model_of(RUN) if who == "trained" else RECIPE["model"]
    policy = qarl.load(model, RECIPE["scheme"], system_prompt=SYSTEM_PROMPTS[who], **PLAIN_POLICY)
    rollouts = policy.generate([row["prompt"] for row in rows], samples=1, max_new_tokens=LONG, temperature=0)
    decode, limit = (
        partial(AutoTokenizer.from_pretrained(model).decode, skip_special_tokens=True),
        RECIPE["max_new_tokens"],
    )
    for row, rollout in zip(rows, rollouts, strict=True):
        row |= {"short": decode(rollout.token_ids[:limit]), "long": rollout.text}
    (WORK / f"{control_name(who, where)}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    graders = {"short": ("short", qarl.grade), "long": ("long", qarl.grade), "lenient": ("long", mentions)}
    return {
        "length": rounded(fmean(len(each.token_ids) for each in rollouts)),
        "over_limit": rounded(fmean(len(each.token_ids) > limit for each in rollouts)),
        "unfinished": rounded(fmean(not each.finished for each in rollouts)),
    } | {
        name: "".join(str(int(grade(row[text], row["answer"]))) for row in rows)
        for name, (text, grade) in graders.items()
    }
