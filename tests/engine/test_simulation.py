import pytest

from tests.support import simulation


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_histories_keep_the_promises_and_heal(first):
    histories = {seed: simulation.run(seed) for seed in range(first, first + 50)}
    assert {seed: each.broken for seed, each in histories.items() if each.broken} == {}
    assert sum(len(each.calls) for each in histories.values()) > 200
