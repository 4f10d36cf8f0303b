"""Sampling from a model directly, with a view of the engine that did it."""

from types import SimpleNamespace
from unittest import mock

from tiny import make_tokenizer

from qarl.sample.generate import generate
from qarl.sample.scheduler import Scheduler
from qarl.sample.settings import EngineSettings


def folder_ending_at(end_tokens):
    """All that an engine reads of a model's folder."""
    return SimpleNamespace(tokenizer=make_tokenizer(), end_tokens=frozenset(end_tokens), special_tokens={})


def generate_with_scheduler(model, end_tokens, prompts, sampling, **settings):
    schedulers = []

    def remembered(*limits):
        schedulers.append(Scheduler(*limits))
        return schedulers[-1]

    with mock.patch("qarl.sample.engine.Scheduler", remembered):
        rollouts = generate(model, folder_ending_at(end_tokens), EngineSettings(**settings), prompts, sampling)
    return rollouts, schedulers[0]
