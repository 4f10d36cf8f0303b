import re

from qarl.data.loading import load_evaluation, load_training
from qarl.data.settings import DataSettings

SETTINGS = DataSettings(data="arithmetic", eval_data="arithmetic")


def parse(problem):
    x, sign, y = re.fullmatch(r"What is (\d+) ([+-]) (\d+)\?", problem.prompt).groups()
    return int(x), sign, int(y)


def test_the_splits_cover_every_sum_and_difference_once_with_right_answers():
    problems = [*load_training(SETTINGS), *load_evaluation(SETTINGS)["arithmetic"]]
    cases = [parse(problem) for problem in problems]
    assert sorted(cases) == [(x, sign, y) for x in range(2, 50) for sign in "+-" for y in range(2, 50)]
    assert [int(problem.answer) for problem in problems] == [x + int(f"{sign}{y}") for x, sign, y in cases]


def test_two_hundred_problems_are_held_out_with_their_mirror_images():
    held_out = {parse(problem) for problem in load_evaluation(SETTINGS)["arithmetic"]}
    assert len(held_out) == 200
    assert held_out == {(y, sign, x) for x, sign, y in held_out}
    assert held_out == {parse(problem) for problem in load_training(DataSettings(data="arithmetic:test"))}
