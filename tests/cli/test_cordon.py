"""`cordon` and `uncordon` as real commands, and their config."""

import pytest

from tests.cli.helpers import STATIC_FLEET, actions


async def test_cordon_has_its_own_time_limit_and_is_asked_until_it_exits_0(lab, fleetwatch):
    vm = await lab.add("a")
    lab.add_old_errors("a")
    note = 'echo "$FLEETWATCH_HOOK $FLEETWATCH_MACHINE $FLEETWATCH_URGENCY" >>ran'

    async def sweep(ending, **keys):
        fleetwatch.configure(lab.config(cordon=f"{note}; {ending}", uncordon=note, **keys))
        return await fleetwatch("sweep", "--json")

    result = await sweep("sleep 600", hook_timeouts={"cordon": "1s"}, interval="3s")
    assert "its cordon hook was ended after 1 s" in result.machines["a"]["note"]
    result = await sweep("exit 75")
    assert (result.code, result.machines["a"]["cordoned"], actions(lab)) == (1, True, [])
    assert ((await sweep("true")).code, vm.healthy) == (0, True)
    *cordons, last = (fleetwatch.folder / "ran").read_text().splitlines()
    assert (set(cordons), last) == ({"cordon a idle"}, "uncordon a ")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ('cordon = "x"', "has a cordon and no uncordon"),
        ('uncordon = "x"\n[fleet.slurm]', "which is its cordon and uncordon"),
        ('hook_timeouts = { drian = "1h" }', 'did you mean "drain"'),
    ],
)
async def test_a_mistake_in_the_config_is_named(fleetwatch, keys, said):
    fleetwatch.configure(f"{STATIC_FLEET}{keys}\n")
    result = await fleetwatch("status")
    assert (result.code, said in result.err) == (2, True), result.err
