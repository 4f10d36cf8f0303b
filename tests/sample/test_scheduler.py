"""The scheduler on lists. A stand-in cache remembers which token of which stream each slot holds."""

import sys
from collections import Counter
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from qarl.records import PAGE_SIZE, pages_for
from qarl.sample.scheduler import Scheduler, Stream

# Each prompt's length, and the lengths of its responses.
GROUPS = st.lists(st.tuples(st.integers(1, 50), st.lists(st.integers(1, 50), min_size=1, max_size=4)), max_size=6)


@dataclass
class Outcome:
    computed: Counter
    """How often each token was run."""
    preemptions: int
    batches: list[int]
    """The responses in each forward."""


def slot_of(segment, position):
    if position >= segment.prompt_length:
        position += -segment.prompt_length % PAGE_SIZE
    return segment.pages[position // PAGE_SIZE], position % PAGE_SIZE


def simulate(groups, pages, most_responses, most_tokens):
    """Play the engine's part, and check every forward. A token is its stream's number and its place in it."""
    streams, responses, lengths = [], {}, {}
    for prompt_length, wanted in groups:
        prompt = Stream([(len(streams), place) for place in range(prompt_length)], unfinished=len(wanted))
        responses[prompt] = [Stream([], prompt) for _ in wanted]
        lengths |= zip(responses[prompt], wanted, strict=True)
        streams += [prompt, *responses[prompt]]
    numbers = {stream: number for number, stream in enumerate(streams)}
    scheduler = Scheduler(streams, pages, most_responses, most_tokens)
    cache, computed, batches = {}, Counter(), []
    most_forwards = len(streams) * sum(prompt + sum(wanted) for prompt, wanted in groups)

    while work := scheduler.step():
        batches.append(sum(stream.prompt is not None for stream, _ in work))
        assert len(batches) <= most_forwards
        assert batches[-1] <= most_responses
        assert sum(len(segment.tokens) for _, segment in work) <= most_tokens
        assert sorted(scheduler.free + [page for stream in streams for page in stream.pages]) == list(range(pages))
        for _, segment in work:
            computed.update(segment.tokens)
            cache |= {slot_of(segment, at): token for at, token in enumerate(segment.tokens, segment.start)}
        for stream, segment in work:
            sequence = (stream.prompt.tokens if stream.prompt else []) + stream.tokens
            end = segment.start + len(segment.tokens)
            assert [cache[slot_of(segment, at)] for at in range(end)] == sequence[:end]
            if end == len(sequence):
                for response in [stream] if stream.prompt else [each for each in responses[stream] if not each.tokens]:
                    response.tokens.append((numbers[response], len(response.tokens)))
                    if len(response.tokens) == lengths[response]:
                        scheduler.finish(response)

    assert all(stream.done for stream in streams)
    assert {response: len(response.tokens) for response in lengths} == lengths
    assert sorted(scheduler.free) == list(range(pages))
    return Outcome(computed, scheduler.preemptions, batches)


def fewest_pages(groups):
    return max((pages_for(prompt) + pages_for(max(wanted)) for prompt, wanted in groups), default=0)


@settings(max_examples=150)
@given(GROUPS, st.integers(0, 8), st.integers(1, 8), st.sampled_from([1, 3, 16, 17, 200]))
def test_every_token_sees_its_own_prefix_and_all_finish_within_any_limits(groups, extra, most_responses, most_tokens):
    outcome = simulate(groups, fewest_pages(groups) + extra, most_responses, most_tokens)
    assert len(outcome.computed) == sum(prompt + sum(wanted) - len(wanted) for prompt, wanted in groups)


@given(GROUPS, st.integers(1, 8), st.sampled_from([3, 16, 200]))
def test_with_room_every_token_is_computed_once(groups, most_responses, most_tokens):
    outcome = simulate(groups, 130, most_responses, most_tokens)
    assert outcome.preemptions == 0
    assert set(outcome.computed.values()) <= {1}


def test_a_group_shares_its_prompts_pages():
    outcome = simulate([(10 * PAGE_SIZE, [8] * 6)], 10 + 2 * 6, 6, 1000)
    assert outcome.batches == [0] + [6] * 7


def test_a_finished_response_makes_room_at_once():
    outcome = simulate([(5, [40, 2, 2, 2, 2])], 100, 2, 100)
    assert outcome.batches == [0] + [2] * 4 + [1] * 35


def test_a_small_cache_preempts_without_thrashing():
    outcome = simulate([(20, [100] * 4)] * 4, 24, 16, 200)
    assert outcome.preemptions > 0
    assert outcome.computed.total() < 2.5 * len(outcome.computed)


def lines_run(prompts, most_responses):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    streams = []
    for _ in range(prompts):
        streams += [prompt := Stream([0] * 5, unfinished=2), Stream([0], prompt), Stream([0], prompt)]
    scheduler, earlier = Scheduler(streams, 8 * prompts, most_responses, 10**6), sys.gettrace()
    sys.settrace(trace)
    try:
        while work := scheduler.step():
            for stream, _ in work:
                if stream.prompt:
                    scheduler.finish(stream)
    finally:
        sys.settrace(earlier)
    return count


def test_work_is_linear_in_the_number_of_prompts():
    for most_responses in (4, 10**6):
        assert lines_run(400, most_responses) < 4.2 * lines_run(100, most_responses)
