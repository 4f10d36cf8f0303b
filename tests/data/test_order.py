from hypothesis import given
from hypothesis import strategies as st

from qarl.data.order import take


@given(st.integers(1, 50), st.integers(-5, 2**70), st.integers(0, 9))
def test_each_epoch_holds_every_problem_once(count, seed, epoch):
    assert sorted(take(count, seed, epoch * count, count)) == list(range(count))


@given(st.integers(1, 20), st.integers(0, 60))
def test_a_stream_resumed_at_any_cursor_equals_the_unbroken_one(count, cursor):
    assert take(count, 3, 0, cursor) + take(count, 3, cursor, 60 - cursor) == take(count, 3, 0, 60)


def test_every_seed_and_epoch_has_its_own_order():
    assert len({tuple(take(30, seed, 30 * epoch, 30)) for seed in range(4) for epoch in range(4)}) == 16
