"""The host's clock jumps."""

import time
from datetime import datetime
from pathlib import Path

import pytest


async def test_a_clock_that_jumps_refills_no_budget_and_ends_no_hold(lab, fleetwatch, monkeypatch):
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    if library is None:
        pytest.skip("no libfaketime; install it")
    await lab.add("lemon", "ec2", bad=True)
    await lab.add("held", "ec2")
    lab.land_on_bad_host("lemon", times=9)
    lab.timings.spot_request_lag = 0
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    await fleetwatch.logs("machine.parked")
    await fleetwatch("hold", "held", "--for", "1h")
    lab.break_gpu("held")
    before = list(lab.actions)

    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("FAKETIME", "+2d")
    monkeypatch.setenv("FAKETIME_DONT_FAKE_MONOTONIC", "1")
    result = await fleetwatch("sweep", "--json")
    assert datetime.fromisoformat(fleetwatch.events[-1]["ts"]).timestamp() > time.time() + 86400
    assert "holds it" in result.machines["held"]["note"]
    assert "parked" in result.machines["lemon"]["note"]
    assert lab.actions == before
