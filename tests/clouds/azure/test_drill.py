"""The drill's limits on how late Azure may be, which are too long to wait for."""

import tomllib

import pytest

from fleetwatch import clouds
from fleetwatch.clouds.azure.drill import AzureDrillWatcher
from fleetwatch.clouds.azure.fleet import AzureFleet


@pytest.mark.parametrize(
    ("minutes_off", "failed"),
    [(9, set()), (11, {"list delay"}), (33, {"list delay", "log caller"})],
)
@pytest.mark.usefixtures("fleet")
async def test_a_list_or_a_log_that_is_too_late_fails(lab, minutes_off, failed):
    await lab.add("a")
    settings = AzureFleet(**tomllib.loads(lab.config())["fleet"][0])
    [machine] = await clouds.list_once(settings)
    watcher = AzureDrillWatcher(settings, machine, evicts=False)
    _, read_list, read_log, read_health = watcher.reads()
    watcher._power.note("deallocated", is_known=True, is_running=False)
    watcher._power.left_at -= minutes_off * 60
    for read in (read_list, read_log, read_health):
        await read()
    await watcher.close()
    assert {check.name for check in watcher.checks() if check.outcome == "fail"} == failed
    assert bool(watcher.awaited()) is ("log caller" not in failed)
