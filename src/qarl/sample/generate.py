"""Rollouts for a list of prompts, from an engine that lives only for the call."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from qarl.model.folder import ModelFolder
from qarl.model.transformer import Transformer
from qarl.records import Rollout, pages_for
from qarl.sample.engine import Engine, Request
from qarl.sample.sampling import Sampling
from qarl.sample.settings import EngineSettings


def generate(
    model: Transformer,
    folder: ModelFolder | None,
    engine_settings: EngineSettings,
    prompts: list[list[int]],
    sampling: Sampling,
) -> list[Rollout]:
    """`sampling.samples` rollouts of each prompt, prompt by prompt."""
    return in_order(stream(model, folder, engine_settings, prompts, sampling))


def in_order(groups: Iterable[tuple[int, list[Rollout]]]) -> list[Rollout]:
    """A sampler's stream as a flat list, prompt by prompt."""
    by_index = dict(groups)
    return [rollout for index in sorted(by_index) for rollout in by_index[index]]


def stream(
    model: Transformer,
    folder: ModelFolder | None,
    engine_settings: EngineSettings,
    prompts: list[list[int]],
    sampling: Sampling,
) -> Iterator[tuple[int, list[Rollout]]]:
    """Each prompt's index and rollouts, as soon as they are complete."""
    if not prompts:
        return
    # Refuse a bad prompt before the cache takes its memory.
    for prompt_ids in prompts:
        model.config.check_tokens(prompt_ids, sampling.max_new_tokens)

    engine = Engine(model, folder, engine_settings, *_usable_cache(prompts, sampling, engine_settings))
    for prompt_index, prompt in enumerate(prompts):
        prompt_ids = list(prompt)  # The rollouts get a copy of their own.
        for sample_index in range(sampling.samples):
            engine.submit(Request(prompt_ids, sampling, prompt_index=prompt_index, sample_index=sample_index))

    groups: defaultdict[int, dict[int, Rollout]] = defaultdict(dict)
    while engine.has_unfinished:
        for request, rollout in engine.step():
            group = groups[request.prompt_index]
            group[request.sample_index] = rollout
            if len(group) == sampling.samples:
                del groups[request.prompt_index]
                yield request.prompt_index, [group[index] for index in range(sampling.samples)]


def _usable_cache(prompts: list[list[int]], sampling: Sampling, settings: EngineSettings) -> tuple[int, int]:
    """The most pages and recurrent states that the call can use at once."""
    num_responses = min(len(prompts) * sampling.samples, settings.rollout_batch)
    num_prompts = min(len(prompts), num_responses + 1)
    prompt_pages = pages_for(max(map(len, prompts)))
    # The scheduler admits a response only while each running one has a page to spare.
    response_pages = pages_for(sampling.max_new_tokens) + 1
    return num_prompts * prompt_pages + num_responses * response_pages, num_prompts + num_responses
