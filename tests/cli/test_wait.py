"""`wait` and `hosts`, as a person types them."""

import asyncio
import signal

import pytest

from tests.support.waiting import until


def calls(lab):
    return [(call.machine, call.name) for call in lab.actions]


def addresses(lab, *names):
    return [lab.vms[name].private_address for name in names]


async def add(lab, *names, cloud="azure", **traits):
    for name in names:
        await lab.add(name, cloud, **traits)


async def add_straggler(lab, name, cloud="azure", boots=1, **traits):
    await lab.add(name, cloud, running=False, **traits)
    lab.boot_without_ssh(name, boots)
    await lab.start(name)


async def test_125_nodes_are_handed_over_after_one_reboot(lab, fleetwatch):
    names = [f"node{number}" for number in range(1, 126)]
    await add(lab, *(name for name in names if name != "node77"), cloud="ec2", gpus=0)
    await add_straggler(lab, "node77", "ec2", gpus=0)
    # No routine probes, and time for every handshake on a loaded machine.
    config = lab.config("repair", interval="10m", boot_grace="10s", size=125)
    fleetwatch.configure(
        config.replace("[ssh]", '[ssh]\nconnect_timeout = "2m"\nprobe_timeout = "2m"')
    )

    result = await fleetwatch("wait", "train", "--hostfile", "hosts", "--timeout", "10m")

    assert result.code == 0, result.err
    assert (fleetwatch.folder / "hosts").read_text().split() == addresses(lab, *names)
    assert calls(lab) == [("node77", "RebootInstances")]
    assert "node77 is being rebooted" in result.err


@pytest.fixture
async def hostfile(lab, fleetwatch):
    """An old host file, beside an observed fleet with a straggler, a bad machine and one off."""
    await add(lab, "n1", "n10", gpus=2)
    await add(lab, "bad", bad=True)
    await add(lab, "off", running=False)
    await add_straggler(lab, "n2", gpus=2)
    fleetwatch.configure(lab.config("observe", boot_grace="3s", restart="always"))
    hostfile = fleetwatch.folder / "hosts"
    hostfile.write_text("old\n")
    return hostfile


async def test_observe_mode_reboots_no_straggler_without_permission(lab, fleetwatch, hostfile):
    waiting = await fleetwatch.start("wait", "tiles", "--hostfile", hostfile, "--json")
    await waiting.says("n2: offers no SSH; may not be rebooted: the fleet is in observe mode")
    refused = await waiting.end(signal.SIGINT)
    assert "may not reboot" in refused.err.splitlines()[0]
    assert refused.code == 1, refused.out + refused.err
    assert refused.json["hosts"] == []
    assert refused.json["needed"] == 5
    assert [name for name, machine in refused.machines.items() if machine["good"]] == ["n1", "n10"]
    assert "ECC" in refused.machines["bad"]["lacks"]
    assert refused.machines["off"]["lacks"].startswith("is stopped")
    assert (hostfile.read_text(), calls(lab)) == ("old\n", [])


async def test_permission_to_repair_covers_only_stragglers(lab, fleetwatch, hostfile):
    flags = ("--min", 3, "--repair", "--format", "openmpi", "--hostfile", hostfile)
    allowed = await fleetwatch("wait", "tiles", *flags)
    assert allowed.code == 0, allowed.out + allowed.err
    assert allowed.out == ""
    assert calls(lab) == [("n2", "restart")]
    lines = [f"{address} slots=2" for address in addresses(lab, "n1", "n2", "n10")]
    assert hostfile.read_text().splitlines() == lines
    assert "\r" not in allowed.err


async def test_two_waits_beside_a_daemon_reboot_once_and_then_move(lab, fleetwatch):
    await add(lab, "a", "b")
    await add_straggler(lab, "c", boots=2)
    fleetwatch.configure(lab.config("observe", boot_grace="4s"))
    await fleetwatch.daemon()

    both = await asyncio.gather(*(fleetwatch("wait", "tiles", "--repair") for _ in range(2)))

    assert [(result.code, result.out.split()) for result in both] == [
        (0, addresses(lab, *"abc"))
    ] * 2
    assert calls(lab) == [("c", "restart"), ("c", "deallocate"), ("c", "start")]


async def test_a_daemon_that_freezes_or_dies_is_not_believed(lab, fleetwatch):
    await add(lab, "a", "b")
    fleetwatch.configure(lab.config("repair"))
    daemon = await fleetwatch.daemon()
    daemon.send(signal.SIGSTOP)
    await lab.evict("b")

    waiting = await fleetwatch.start("wait", "tiles")
    await waiting.says("1 good, of 2 needed")
    assert calls(lab) == []
    await daemon.end(signal.SIGKILL)

    result = await waiting.end()
    assert result.code == 0, result.out + result.err
    assert result.out.split() == addresses(lab, "a", "b")
    assert "The other fleetwatch has ended" in result.err
    assert calls(lab) == [("b", "start")]


async def test_it_says_so_if_it_leaves_a_machine_stopped(lab, fleetwatch):
    await add(lab, "a")
    await add(lab, "bad", bad=True)
    lab.capacity = False
    fleetwatch.configure(lab.config("repair"))
    waiting = await fleetwatch.start("wait", "tiles")
    await until(lambda: ("bad", "start") in calls(lab), within=60)

    result = await waiting.end(signal.SIGTERM)
    assert result.code == 1, result.out + result.err
    assert result.out == ""
    assert (
        "bad was stopped by fleetwatch, and is owed a start; run `fleetwatch sweep`" in result.err
    )


async def test_hosts_looks_afresh_and_changes_nothing(lab, fleetwatch):
    await add(lab, "a", "b", "c", cloud="ec2")
    fleetwatch.configure(lab.config("repair", ready="true"))
    first = await fleetwatch("hosts", "train", "--format", "mpich", "--slots", 4)
    assert first.code == 0, first.out + first.err
    assert first.out.split() == [f"{address}:4" for address in addresses(lab, *"abc")]
    assert not fleetwatch.state.exists()

    await fleetwatch("sweep")
    logged = fleetwatch.events
    lab.break_gpu("a")
    await lab.reboot("b")
    await lab.stop("c")
    none = await fleetwatch("hosts", "train")
    assert none.code == 1, none.out + none.err
    assert none.out == ""
    assert "b: is waiting for its ready hook" in none.err
    assert (fleetwatch.events, calls(lab)) == (logged, [])


async def test_bad_usage_is_refused_before_the_wait(lab, fleetwatch):
    await add(lab, "a", cloud="ec2")
    fleetwatch.configure(lab.config())
    for flags, words in (
        (["trian"], 'did you mean "train"'),
        (["train", "--hostfile", "no/such/hosts"], "cannot be written"),
        (["train", "--hostfile", "."], "is not a plain file"),
    ):
        result = await fleetwatch("wait", *flags)
        assert result.code == 2, result.out + result.err
        assert words in result.err


async def test_it_gives_up_if_the_first_listing_is_denied(lab, fleetwatch):
    await add(lab, "a", cloud="ec2")
    fleetwatch.configure(lab.config())
    lab.fail("DescribeInstances", status=403, code="UnauthorizedOperation", times=None)
    denied = await fleetwatch("wait", "train")
    assert denied.code == 3, denied.out + denied.err
    assert "Gave up" in denied.err


async def test_at_its_time_limit_it_says_what_is_lacking(sshd, fleetwatch):
    fleetwatch.configure(sshd.config(hosts=[sshd.host, f"nobody-at-all@{sshd.host}"], size=3))
    await fleetwatch.daemon()
    result = await fleetwatch("wait", "rack", "--timeout", "1s", "--hostfile", "hosts")
    *_, lack, summary = result.err.splitlines()
    assert "refused the login of nobody-at-all" in lack
    assert summary.startswith("Timed out after")
    assert summary.endswith("1 good, of 3 needed; the fleet has only 2 machines.")
    assert result.code == 1, result.out + result.err
    assert list(fleetwatch.folder.glob("hosts")) == []


async def test_the_engine_does_not_repeat_a_reboot_that_wait_ordered(lab, fleetwatch):
    await add(lab, "a", "b")
    await add_straggler(lab, "c", boots=2)
    fleetwatch.configure(lab.config("repair", boot_grace="4s"))
    assert (await fleetwatch("wait", "tiles")).code == 0
    assert calls(lab) == [("c", "restart"), ("c", "deallocate"), ("c", "start")]


async def test_it_touches_no_job_and_no_machine_that_it_can_do_without(lab, fleetwatch):
    await add(lab, "a")
    await add(lab, "bad", bad=True)
    job = '[[job]]\nname = "llm"\nfleet = "tiles"\ncommand = "true"\non_done = "down"\nsize = 1\n'
    fleetwatch.configure(lab.config("repair") + job)
    enough = await fleetwatch("wait", "tiles", "--min", 1, "--timeout", "2m")
    assert enough.code == 0, enough.out + enough.err
    assert calls(lab) == []

    assert (await fleetwatch("wait", "tiles", "--timeout", "2m")).code == 0
    assert calls(lab) == [("bad", "deallocate"), ("bad", "start")]
    assert not (lab.sysroot("a") / "home/.fleetwatch/jobs").exists()
