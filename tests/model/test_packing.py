from itertools import groupby, pairwise
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from qarl.model.packing import micro_batches

GROUPS = st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(1, 30), min_size=1, max_size=5)), max_size=6)


@settings(max_examples=150)
@given(GROUPS, st.integers(1, 150), st.sets(st.integers(0, 30)))
def test_micro_batches_keep_their_bound_and_split_only_what_cannot_fit(groups, most, left_out):
    responses = [
        SimpleNamespace(prompt_ids=[number] * prompt, token_ids=[0] * length)
        for number, (prompt, lengths) in enumerate(groups)
        for length in lengths
    ]

    def by_prompt(indices):
        return [list(members) for _, members in groupby(indices, key=lambda index: responses[index].prompt_ids)]

    def size(batch):
        prompts = sum(len(responses[group[0]].prompt_ids) for group in by_prompt(batch))
        return prompts + sum(len(responses[index].token_ids) for index in batch)

    indices = [index for index in range(len(responses)) if index not in left_out]
    batches = list(micro_batches(responses, indices, most))
    assert [index for batch in batches for index in batch] == indices
    assert all(batch and (size(batch) <= most or len(batch) == 1) for batch in batches)
    assert all(size(first + second) > most for first, second in pairwise(batches))
    whole = [group for batch in batches for group in by_prompt(batch)]
    assert all(group in whole for group in by_prompt(indices) if size(group) <= most)
