"""`sweep`: one pass over every fleet."""

import asyncio
import signal

import pytest

from tests.support.waiting import until


async def test_the_table_puts_what_needs_attention_first(lab, fleetwatch):
    await lab.add("a-fine")
    await lab.add("b-off", running=False)
    await lab.add("c-no-gpu", gpus=0)
    await lab.add("z-bad", bad=True)
    fleetwatch.configure(lab.config(mode="observe"))
    result = await fleetwatch("sweep")
    rows = result.out.partition("NOTE\n")[2].splitlines()
    assert rows[0].split()[:4] == ["z-bad", "tiles", "running", "move"]
    assert "28 uncorrectable" in rows[0]
    assert "would move it" in rows[0]
    assert rows[-1] == "4 machines: 2 healthy, 1 move, 1 not running. 1 needs attention."
    assert result.code == 1, result.out + result.err
    assert result.err == ""
    assert lab.actions == []


@pytest.mark.parametrize("cloud", ["azure", "ec2"])
async def test_a_sweep_sees_a_move_through_to_a_new_public_address(lab, fleetwatch, cloud):
    vm = await lab.add("a", cloud, bad=True)
    await lab.add("off", cloud, running=False)
    before = vm.public_address
    fleetwatch.configure(lab.config() + '\n[fleet.ssh]\naddress = "public"\n')
    result = await fleetwatch("sweep", "--json")
    machine = result.machines["a"]
    assert result.code == 0, result.out + result.err
    assert machine["verdict"] == "healthy"
    assert machine["findings"] == []
    assert before != machine["public_address"] == vm.public_address
    assert result.machines["off"]["verdict"] is None
    assert result.json["events"] == fleetwatch.events


async def test_a_dry_run_stores_nothing_and_needs_no_lease(lab, fleetwatch):
    await lab.add("a", bad=True)
    fleetwatch.configure(lab.config())
    assert "would be moved" in (await fleetwatch("sweep", "--dry-run")).out
    assert not fleetwatch.state.exists()

    fleetwatch.configure(lab.config(mode="observe"))
    await fleetwatch.daemon()
    fleetwatch.configure(lab.config())
    assert (await fleetwatch("sweep", "--dry-run")).code == 1
    assert lab.actions == []


async def test_quiet_prints_only_news(lab, fleetwatch):
    await lab.add("a")
    fleetwatch.configure(lab.config(mode="observe"))

    async def quiet():
        result = await fleetwatch("sweep", "--quiet")
        return result.code, result.out + result.err

    assert await quiet() == (0, "")
    lab.break_gpu("a")
    assert "28 uncorrectable" in (await quiet())[1]
    assert await quiet() == (1, "")


async def test_overlapping_sweeps_never_both_act(lab, fleetwatch):
    await lab.add("a", bad=True)
    lab.fail("list", hang=True)
    fleetwatch.configure(lab.config())
    sweeps = [asyncio.create_task(fleetwatch("sweep")) for _ in range(3)]
    await until(lambda: sum(sweep.done() for sweep in sweeps) == 2)
    lab.clear_faults()
    assert sorted(result.code for result in await asyncio.gather(*sweeps)) == [0, 4, 4]
    assert [call.name for call in lab.actions] == ["deallocate", "start"]


@pytest.mark.parametrize("how", ["--no-wait", "--timeout=8s", signal.SIGINT])
async def test_a_sweep_that_leaves_a_machine_off_says_so(lab, fleetwatch, how):
    vm = await lab.add("a", bad=True)
    lab.timings.stop = 600
    fleetwatch.configure(lab.config())
    if how == signal.SIGINT:
        sweep = await fleetwatch.start("sweep")
        await until(lambda: lab.actions)
        result = await sweep.end(how)
    else:
        result = await fleetwatch("sweep", how)
    assert result.code == 1, result.out + result.err
    assert vm.power == "stopping"
    assert "1 owed a start" in result.out


@pytest.mark.parametrize("kind", ["one_time", "auto_scaling", "instance_store"])
async def test_what_could_not_be_started_again_is_reported_not_stopped(lab, fleetwatch, kind):
    await lab.add("a", "ec2", bad=True, **{kind: True})
    fleetwatch.configure(lab.config())
    result = await fleetwatch("sweep", "--json")
    assert result.code == 1, result.out + result.err
    assert lab.actions == []
    assert "will not move it" in result.machines["a"]["note"]


async def test_an_unreachable_cloud_outranks_a_bad_machine(lab, fleetwatch):
    await lab.add("a", "azure")
    await lab.add("b", "ec2", bad=True)
    lab.fail("list", status=403, code="AuthorizationFailed", times=None)
    fleetwatch.configure(lab.config(mode="observe"))
    result = await fleetwatch("sweep", "--json")
    assert result.code == 3, result.out + result.err
    assert list(result.machines) == ["b"]
    assert result.json["problems"][0]["fleet"] == "tiles"


async def test_a_selector_that_matches_nothing_needs_attention(lab, fleetwatch):
    await lab.add("a")
    fleetwatch.configure(lab.config(names=["b*"]))
    result = await fleetwatch("sweep")
    assert result.code == 1
    assert "no machine matches" in result.err


async def test_text_from_a_guest_or_a_cloud_cannot_drive_the_terminal(lab, fleetwatch):
    await lab.add("[red]a\u202e", "ec2")
    lab.set_smi("[red]a\u202e", "\x1b]0;owned\x07\x9b2J [/b] {reason}", 9)
    fleetwatch.configure(lab.config())
    result = await fleetwatch("sweep")
    assert "[red]a?" in result.out
    assert "[/b] {reason}" in result.out
    assert all(line.isprintable() for line in result.out.split("\n"))


@pytest.mark.parametrize(
    ("arguments", "says"),
    [(["--config", "absent.toml"], "absent.toml"), (["--timeout", "soon"], "not a duration")],
)
async def test_bad_usage_exits_2(fleetwatch, arguments, says):
    result = await fleetwatch("sweep", "--json", *arguments)
    assert result.code == 2
    assert says in result.err
    assert says in result.json["error"]


@pytest.mark.parametrize(
    ("capture", "verdict", "code"),
    [("h100-8gpu-580", "healthy", 0), ("h100-8gpu-sram-threshold", "move", 1)],
)
async def test_a_static_host_on_openssh_with_a_recorded_card(
    sshd, captures, fleetwatch, capture, verdict, code
):
    sshd.set_smi((captures / f"gpu/smi-xml/{capture}.xml").read_bytes())
    fleetwatch.configure(sshd.config(mode="repair"))
    result = await fleetwatch("sweep", "--json")
    assert result.machines[sshd.host]["verdict"] == verdict
    assert result.code == code, result.out + result.err
