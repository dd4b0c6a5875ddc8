"""`repair`, `down` and `up`, as a person types them."""

import asyncio
import os
import signal
import sys

import pytest

from tests.support.waiting import until


def calls(lab, name):
    return [call.name for call in lab.actions if call.machine == name]


@pytest.mark.parametrize(("mode", "daemon"), [("observe", False), ("repair", True)])
async def test_fleets_go_down_stay_down_and_come_up_ready(lab, fleetwatch, mode, daemon):
    for name, cloud in {"a1": "azure", "a2": "azure", "e1": "ec2", "e2": "ec2"}.items():
        await lab.add(name, cloud)
    fleetwatch.configure(lab.config(mode, restart="always", ready="echo x >> readied"))
    if daemon:
        await fleetwatch.daemon()

    down = await fleetwatch("down", "tiles", "train", "--yes")
    assert down.code == 0, down.out + down.err
    assert down.err == ""
    assert down.out.splitlines()[-1] == "Done for 4 machines."
    if not daemon:
        fleetwatch.configure(lab.config("repair", restart="always"))
        assert "kept off by `fleetwatch down`" in (await fleetwatch("sweep")).out
        fleetwatch.configure(lab.config(mode, ready="echo x >> readied"))
    assert {vm.power for vm in lab.vms.values()} == {"stopped"}

    up = await fleetwatch("up", "tiles", "train", "--yes", "--json")
    assert up.code == 0, up.out + up.err
    assert [machine["verdict"] for machine in up.machines.values()] == ["healthy"] * 4
    assert calls(lab, "a1") == ["deallocate", "start"]
    assert calls(lab, "e1") == ["StopInstances", "StartInstances"]
    assert [(lab.sysroot(name) / "home/readied").read_text() for name in lab.vms] == ["x\n"] * 4


@pytest.mark.parametrize(
    ("daemon", "flags", "expected"),
    [(True, [], ["deallocate", "start"]), (False, ["--reboot"], ["restart"])],
)
async def test_repair_touches_only_the_machine_named(lab, fleetwatch, daemon, flags, expected):
    await lab.add("a")
    await lab.add("bad", bad=True)
    fleetwatch.configure(lab.config("observe"))
    await (fleetwatch.daemon() if daemon else fleetwatch("sweep"))
    fleetwatch.configure(lab.config("repair"))  # only a process without a daemon reads this
    result = await fleetwatch("repair", "a", *flags)
    assert result.code == 0, result.out + result.err
    assert result.out.splitlines()[-1] == "Done for 1 machine."
    assert (calls(lab, "a"), calls(lab, "bad")) == (expected, [])


async def test_a_whole_fleet_needs_a_yes(lab, fleetwatch):
    vm = await lab.add("a")
    fleetwatch.configure(lab.config())
    piped = await fleetwatch("down", "tiles", stdin=b"yes\n")
    assert piped.code == 2
    assert "this would stop all of fleet tiles; add --yes" in piped.err

    async def answer(typed):
        keyboard, terminal = os.openpty()
        with open(keyboard, "wb", 0) as keys, open(terminal) as stdin:
            keys.write(typed)
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "fleetwatch", "down", "tiles"),
                cwd=fleetwatch.folder,
                stdin=stdin,
            )
            return await process.wait(), vm.power

    assert await answer(b"\n") == (2, "running")
    assert await answer(b"y\n") == (0, "stopped")


async def test_one_wrong_name_means_that_nothing_is_done(lab, fleetwatch):
    await lab.add("gpu-1")
    await lab.add("tiles", "ec2")
    fleetwatch.configure(lab.config())
    for early in await asyncio.gather(fleetwatch("hold", "gpu-1"), fleetwatch("down", "gpu-1")):
        assert early.code == 3
        assert "run `fleetwatch sweep` first" in early.err
    assert not fleetwatch.state.exists()

    await fleetwatch("sweep")
    unknown, twin = await asyncio.gather(
        fleetwatch("down", "gpu-1", "gpu1"), fleetwatch("down", "tiles", "--yes")
    )
    assert unknown.code == 2, unknown.out + unknown.err
    assert twin.code == 2, twin.out + twin.err
    assert lab.actions == []
    assert fleetwatch.events == []
    assert 'did you mean "gpu-1"?' in unknown.err
    assert f"give one of tiles/, {lab.vms['tiles'].id}" in twin.err
    assert (await fleetwatch("hold", "train/tiles")).out == "Holding tiles until released.\n"


@pytest.mark.parametrize(("name", "daemon"), [("a", False), ("tiles", False), ("tiles", True)])
async def test_an_order_outlasts_a_cloud_that_refuses(lab, fleetwatch, name, daemon):
    vm = await lab.add("a")
    fleetwatch.configure(lab.config())
    await (fleetwatch.daemon() if daemon else fleetwatch("sweep"))
    for call in ("list", "list_status", "get", "instance_view"):
        lab.fail(call, status=403, code="AuthorizationFailed", times=None)
    result = await fleetwatch("down", name, "--yes", "--timeout", "30s")
    assert result.code == 3, result.out + result.err
    assert lab.actions == []
    assert "AuthorizationFailed" in result.out
    assert "the rest of the order" in result.out

    lab.clear_faults()
    if not daemon:
        await fleetwatch("sweep")
    await until(lambda: vm.power == "stopped")


async def test_an_order_for_an_empty_fleet_is_no_success(lab, fleetwatch):
    await lab.add("a", "ec2")
    fleetwatch.configure(lab.config(all=None, names=["typo-*"]))
    result = await fleetwatch("down", "train", "--yes")
    assert result.code == 1, result.out + result.err
    assert lab.actions == []
    assert "no machine matches" in result.out


async def test_an_interrupted_repair_says_what_is_owed(lab, fleetwatch):
    await lab.add("a")
    lab.timings.stop = 600
    fleetwatch.configure(lab.config("observe"))
    repair = await fleetwatch.start("repair", "tiles", "--yes")
    await until(lambda: lab.actions)
    result = await repair.end(signal.SIGINT)
    assert result.code == 1
    assert "the rest of the order" in result.out
    assert "a is owed a start" in (await fleetwatch("hold", "a")).out
