"""`init`'s proposals, and the file that it writes."""

import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetwatch.clouds.provider import DiscoveredMachine, Place
from fleetwatch.model.machine import Machine, Power
from fleetwatch.services import UsageError, init
from fleetwatch.services.init import propose
from fleetwatch.services.init_options import fleet_of
from tests.cli.helpers import HOSTILE

WORDS = st.sampled_from(["a", "a1", "a2", "a*", " a", "all", "7", "", HOSTILE]) | st.text(
    max_size=4
)


TAGS = st.dictionaries(st.just("role") | WORDS, WORDS, max_size=2)


def test_a_dangling_link_is_not_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    with pytest.raises(UsageError, match="overwrites nothing"):
        init.create_config_file(tmp_path / "link", "")
    assert not (tmp_path / "target").exists()


@pytest.mark.slow
@given(st.lists(st.tuples(WORDS, TAGS, st.booleans()), min_size=1, max_size=6))
def test_whatever_the_names_each_fleet_takes_its_own_machines_alone(described):
    found = [
        DiscoveredMachine(
            Machine(
                f"i-{n}", name or f"i-{n}", "ec2", "", Power.RUNNING, "a-b-1", "", spot, tags=tags
            )
        )
        for n, (name, tags, spot) in enumerate(described)
    ]
    proposals, unselectable = propose([Place(HOSTILE, {"cloud": "ec2", "region": "a-b-1"}, found)])
    placed = [machine.id for proposal in proposals for machine in proposal.machines]
    assert sorted(placed + [machine.id for machine in unselectable]) == [
        discovered.machine.id for discovered in found
    ]

    text = init.config_text([(proposal, {}) for proposal in proposals])
    assert text.replace("\n", "").isprintable()
    tables = tomllib.loads(text).get("fleet", [])
    assert len({table["name"] for table in tables}) == len(proposals)
    for table, proposal in zip(tables, proposals, strict=True):
        fleet = fleet_of(table)
        assert fleet.mode == "observe"
        taken = {discovered.machine.id for discovered in found if fleet.selects(discovered.machine)}
        assert taken == {machine.id for machine in proposal.machines}
