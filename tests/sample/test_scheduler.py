"""The scheduler on lists. A stand-in cache remembers which token of which span each slot holds.

A stand-in for a recurrent state is the list of the tokens that went into it.
"""

import itertools
import random
import sys
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qarl.records import PAGE_SIZE, pages_for
from qarl.sample.scheduler import Scheduler

# Each prompt's length, and the lengths of its responses.
GROUPS = st.lists(st.tuples(st.integers(1, 50), st.lists(st.integers(1, 50), min_size=1, max_size=4)), max_size=6)
NUM_STATES = st.just(0) | st.integers(2, 9)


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


class Simulation:
    """Plays the engine's part, and checks every forward. No two spans have a token in common."""

    def __init__(self, pages, most_responses, most_tokens, num_states=0):
        self.scheduler, self.pages = Scheduler(pages, most_responses, most_tokens, num_states), pages
        self.num_states, self.states = num_states, {}
        self.cache, self.computed, self.batches, self.serial = {}, Counter(), [], itertools.count()
        self.live = []

    def new_tokens(self, count):
        return [next(self.serial) for _ in range(count)]

    def add(self, prompt_ids):
        self.live.append(self.scheduler.add(prompt_ids))
        return self.live[-1]

    def remove(self, response):
        self.live.remove(response)
        self.scheduler.remove(response)

    def step(self):
        """The responses that got a token."""
        scheduler = self.scheduler
        batch = scheduler.schedule()
        self.batches.append(sum(segment.start >= segment.prompt_length for segment in batch.segments))
        assert self.batches[-1] <= scheduler.max_responses
        assert 0 < sum(len(segment.tokens) for segment in batch.segments) <= scheduler.max_tokens
        spans = {*self.live, *(response.prompt for response in self.live)}
        assert sorted(scheduler.free_pages + [page for span in spans for page in span.pages]) == list(range(self.pages))

        places = [(each, at) for each in batch.segments for at in range(each.start, each.start + len(each.tokens))]
        for segment, at in places:
            self.cache[slot_of(segment, at)] = segment.tokens[at - segment.start]
            self.computed[segment.tokens[at - segment.start]] += 1
        sequences = [response.prompt.tokens + response.tokens for response in self.live]
        for segment in batch.segments:
            seen = self.prefix(segment, segment.start + len(segment.tokens) - 1)
            assert any(seen == sequence[: len(seen)] for sequence in sequences)
        if self.num_states:
            held = [span.state for span in spans if span.state]
            assert sorted(scheduler.states.free + held) == list(range(1, self.num_states + 1))
            self.advance_states([each for each in batch.segments if each.start < each.prompt_length])
            self.advance_states([each for each in batch.segments if each.start >= each.prompt_length])
        for response, row in batch.rows.items():
            assert self.prefix(*places[row]) == response.prompt.tokens + response.tokens
            response.tokens += self.new_tokens(1)
        return list(batch.rows)

    def advance_states(self, segments):
        """They run side by side, so none may use a slot that another writes."""
        for segment in segments:
            others = [other for other in segments if other is not segment]
            assert all(segment.state_to not in (0, other.state_from, other.state_to) for other in others)
            before = [] if segment.state_from == -1 else self.states[segment.state_from]
            assert before == self.prefix(segment, segment.start - 1)
            self.states[segment.state_to] = before + segment.tokens

    def prefix(self, segment, last):
        return [self.cache[slot_of(segment, at)] for at in range(last + 1)]

    def check_empty(self):
        scheduler = self.scheduler
        assert sorted(scheduler.free_pages) == list(range(self.pages))
        assert not (scheduler.prompts or scheduler.waiting or scheduler.running or scheduler.idle)
        if self.num_states:
            assert sorted(scheduler.states.free) == list(range(1, self.num_states + 1))


def num_sampled(response):
    return len(response.tokens) - response.num_borrowed


def simulate(groups, pages, most_responses, most_tokens, num_states=0):
    simulation, lengths = Simulation(pages, most_responses, most_tokens, num_states), {}
    for prompt_length, wanted in groups:
        prompt_ids = simulation.new_tokens(prompt_length)
        lengths |= {simulation.add(prompt_ids): length for length in wanted}
    most_forwards = (len(groups) + len(lengths)) * sum(prompt + sum(wanted) for prompt, wanted in groups)
    while simulation.live:
        for response in simulation.step():
            if num_sampled(response) == lengths[response]:
                simulation.remove(response)
        assert len(simulation.batches) <= most_forwards
    assert {response: num_sampled(response) for response in lengths} == lengths
    simulation.check_empty()
    return Outcome(simulation.computed, simulation.scheduler.preemptions, simulation.batches)


def fewest_pages(groups):
    return max((pages_for(prompt) + pages_for(max(wanted)) for prompt, wanted in groups), default=0)


@settings(max_examples=150)
@given(GROUPS, st.integers(0, 8), st.integers(1, 8), st.sampled_from([1, 3, 16, 17, 200]), NUM_STATES)
def test_every_token_sees_its_own_prefix_and_all_finish_within_any_limits(
    groups, extra, most_responses, most_tokens, num_states
):
    outcome = simulate(groups, fewest_pages(groups) + extra, most_responses, most_tokens, num_states)
    assert len(outcome.computed) == sum(prompt + sum(wanted) - len(wanted) for prompt, wanted in groups)


@given(GROUPS, st.integers(1, 8), st.sampled_from([3, 16, 200]))
def test_with_room_every_token_is_computed_once(groups, most_responses, most_tokens):
    outcome = simulate(groups, 130, most_responses, most_tokens)
    assert outcome.preemptions == 0
    assert set(outcome.computed.values()) <= {1}


@pytest.mark.parametrize("num_states", [2, 3, 5, 40])
@pytest.mark.parametrize("most_tokens", [7, 200])
def test_however_few_the_states_only_a_prompts_last_token_is_computed_for_each_response(num_states, most_tokens):
    outcome = simulate([(20, [9, 3, 5, 12]), (1, [4] * 4), (33, [2, 2, 8, 1])], 130, 8, most_tokens, num_states)
    assert Counter(outcome.computed.values()) == {1: len(outcome.computed) - 3, 4: 3}
    assert max(outcome.batches) <= num_states


@pytest.mark.parametrize("seed", range(10))
def test_paused_responses_keep_their_states_while_there_is_one_slot_more(seed):
    choose, simulation = random.Random(seed), Simulation(200, 8, 30, num_states=5)
    paused = []
    for _ in range(200):
        if len(simulation.live) < 4 and choose.random() < 0.5:
            simulation.add(simulation.new_tokens(choose.randint(1, 40)))
        elif paused and choose.random() < 0.2:
            simulation.scheduler.resume(paused.pop(0))
        elif len(simulation.live) > len(paused):
            for response in simulation.step():
                if len(response.tokens) == 5:
                    simulation.remove(response)
                elif choose.random() < 0.4:
                    simulation.scheduler.pause(response)
                    paused.append(response)
    assert set(simulation.computed.values()) == {1}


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


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_responses_may_join_pause_resume_and_leave_at_any_time(seed, is_recurrent):
    choose = random.Random(seed)
    limits = choose.randint(7, 14), choose.randint(1, 6), choose.choice([1, 5, 17, 200])
    simulation = Simulation(*limits, num_states=choose.randint(2, 6) if is_recurrent else 0)
    scheduler, paused = simulation.scheduler, []
    prompts = [simulation.new_tokens(length) for length in (1, 16, 33)]
    for _ in range(300):
        action = choose.random()
        if action < 0.1:
            simulation.add(choose.choice(prompts))
        elif action < 0.14 and simulation.live:
            simulation.remove(response := choose.choice(simulation.live))
            paused = [each for each in paused if each is not response]
        elif action < 0.25 and paused:
            response = paused.pop(choose.randrange(len(paused)))
            response.tokens += simulation.new_tokens(choose.randint(0, 20))
            scheduler.resume(response)
        elif len(simulation.live) > len(paused):
            for response in simulation.step():
                if len(response.tokens) >= 44:
                    simulation.remove(response)
                elif choose.random() < 0.2:
                    scheduler.pause(response)
                    paused.append(response)
    for response in list(simulation.live):
        simulation.remove(response)
    simulation.check_empty()


def lines_run(prompts, most_responses, num_states):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    scheduler, earlier = Scheduler(8 * prompts, most_responses, 10**6, num_states), sys.gettrace()
    sys.settrace(trace)
    try:
        for index in range(2 * prompts):
            scheduler.add([index // 2] * 5)
        while rows := scheduler.schedule().rows:
            for response in rows:
                response.tokens.append(0)
                if num_sampled(response) == 2:
                    scheduler.remove(response)
        assert not scheduler.prompts
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.parametrize("limits", [(4, 0), (10**6, 0), (10**6, 7), (10**6, 2000)], ids=str)
def test_work_is_linear_in_the_number_of_prompts(limits):
    assert lines_run(400, *limits) < 4.2 * lines_run(100, *limits)
