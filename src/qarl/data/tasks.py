"""The problems of the bundled recipes with episodes. Each split is the same for every seed."""

import random
from itertools import combinations
from typing import Any

_PLACES = (
    "attic barn cave garden kitchen tower forest bridge church school market river "
    "mill farm park lake hill shop hall yard camp dock mine bank"
)
_HELD_OUT_PLACES = "castle library cellar island temple harbor museum valley station cabin desert village"
_CLUES = (
    "Try the {place}, not the {decoy}. Which place?",
    "Skip the {decoy} and try the {place}. Which place?",
    "The {decoy} is empty. Search the {place}. Which place?",
    "Search the {place}. The {decoy} is empty. Which place?",
)
_TRAIL_LENGTH = 3

_PRODUCTS = (
    "A crate holds {a} nails. How many nails are in {b} crates?",
    "A ticket costs {a} dollars. What do {b} tickets cost?",
    "How many seats are {a} rows of {b}?",
    "Multiply {a} by {b}.",
)

_TRAINING_PROBLEMS = 1000
_HELD_OUT_PROBLEMS = 100


def treasure_hunts(held_out: bool) -> list[dict[str, Any]]:
    """Trails of places, each with a clue that also names a decoy. The held-out trails have places of their own."""
    places = (_HELD_OUT_PLACES if held_out else _PLACES).split()
    rng = random.Random(int(held_out))
    rows = []
    for _ in range(_HELD_OUT_PROBLEMS if held_out else _TRAINING_PROBLEMS):
        chosen = rng.sample(places, 2 * _TRAIL_LENGTH)
        trail, decoys = chosen[:_TRAIL_LENGTH], chosen[_TRAIL_LENGTH:]
        clues = []
        for place, decoy in zip(trail, decoys, strict=True):
            clues.append(rng.choice(_CLUES).format(place=place, decoy=decoy))
        rows.append({"prompt": clues[0], "extra_info": {"trail": trail, "decoys": decoys, "clues": clues}})
    return rows


def products(held_out: bool) -> list[dict[str, Any]]:
    """Word problems that multiply two numbers of three digits. No pair of numbers is in both splits."""
    rng = random.Random(0)
    pairs = rng.sample(list(combinations(range(101, 1000), 2)), _HELD_OUT_PROBLEMS + _TRAINING_PROBLEMS)
    rows = []
    for pair in pairs:
        a, b = rng.sample(pair, 2)
        rows.append({"prompt": rng.choice(_PRODUCTS).format(a=a, b=b), "answer": str(a * b)})
    return rows[:_HELD_OUT_PROBLEMS] if held_out else rows[_HELD_OUT_PROBLEMS:]
