from hypothesis import given
from hypothesis import strategies as st

from fleetwatch.config.hosts import expand_hosts
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.names import as_ranges, display_names


def test_runs_of_numbers_are_folded():
    names = [f"node{number:02}" for number in (*range(1, 17), 20)]
    assert as_ranges([*names, "head", "a9-x", "a10-x", "b7"]) == (
        "a[9-10]-x, b7, head, node[01-16,20]"
    )


@given(st.sets(st.from_regex(r"[ab][019]{0,3}x?", fullmatch=True), min_size=1))
def test_what_is_printed_can_be_typed(names):
    assert set(expand_hosts(as_ranges(names))) == names


def test_namesakes_go_by_their_ids():
    named = {"i-1": "worker", "i-2": "worker", "i-3": "head"}
    machines = [Machine(key, name, "ec2", key, Power.RUNNING) for key, name in named.items()]
    assert list(display_names(machines).values()) == ["i-1", "i-2", "head"]
