"""Both recoveries of the state, through the real command, the lab's clouds and real SSH."""

import shutil

import pytest

from tests.jobs.processes import is_alive, pids
from tests.support.waiting import until

WORKER = "echo $$ >>pids; echo rank {rank} of {generation}: $(wc -l <{hostfile}); exec sleep 300"


def running(lab):
    return {name: live for name in lab.vms if (live := list(filter(is_alive, pids(lab, name))))}


async def fail_over(lab, fleetwatch, runners=2):
    """From a and b to c and b. Returns a backup of the state from before that."""
    assert (await fleetwatch("sweep")).code == 0
    await until(lambda: pids(lab, "a"))
    backup = shutil.copytree(fleetwatch.state, fleetwatch.folder / "backup")
    await lab.stop("a")
    await fleetwatch("sweep")
    await until(lambda: "c" in running(lab) and len(running(lab)) == runners)
    await lab.start("a")
    return backup


def recover(fleetwatch, backup=None):
    for path in fleetwatch.state.glob("state.db*"):
        path.unlink()
    for path in backup.glob("state.db*") if backup else ():
        shutil.copy(path, fleetwatch.state)


def as_earlier_releases_left_it(lab):
    files = [path for name in lab.vms for path in lab.sysroot(name).glob("home/.fl*/**/terms")]
    assert files
    for path in files:
        path.unlink()


@pytest.mark.parametrize(
    ("keys", "restored", "has_terms"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"restart": "member"}, True, False),
        ({"restart": "member"}, False, True),
        ({"on": "head"}, False, False),
    ],
)
async def test_a_job_that_has_failed_over_is_adopted(
    lab, fleetwatch, configure, keys, restored, has_terms
):
    for name in "abc":
        await lab.add(name, "ec2")
    configure(WORKER, size=2, **keys)
    backup = await fail_over(lab, fleetwatch, runners=1 if "on" in keys else 2)
    before, generation = running(lab), 1 if "restart" in keys else 2
    recover(fleetwatch, restored and backup)
    if not has_terms:
        as_earlier_releases_left_it(lab)

    swept = await fleetwatch("sweep")
    (job,) = (await fleetwatch("job", "status", "llm", "--json")).json["jobs"]
    assert running(lab) == before
    assert "is adopted" in swept.out
    assert (job["state"], job["generation"], job["note"]) == ("running", generation, "")
    assert [member["machine"] for member in job["members"]] == ["c", "b"]
    logs = await fleetwatch("job", "logs", "llm", "--machine", "c")
    assert logs.out == f"rank 0 of {generation}: 2\n"
    assert (await fleetwatch("job", "stop", "llm")).code == 0
    assert running(lab) == {}


async def test_a_remnant_is_stopped_and_the_next_generation_launched(lab, fleetwatch, configure):
    for name in "abc":
        await lab.add(name, "ec2")
    configure(WORKER, size=2)
    await fail_over(lab, fleetwatch)
    (remnant,) = running(lab)["b"]
    recover(fleetwatch)
    await lab.delete("c")

    configure(WORKER, mode="observe", size=2)
    assert "it would be stopped on b" in (await fleetwatch("sweep")).out
    assert is_alive(remnant)
    configure(WORKER, size=2)
    assert "generation 3 on 2 machines" in (await fleetwatch("sweep")).out
    assert not is_alive(remnant)


async def test_a_stop_ends_both_copies_that_an_earlier_release_left(lab, fleetwatch, configure):
    for name in "ab":
        await lab.add(name, "ec2")
    job = f'[[job]]\nname = "llm"\nfleet = "train"\ncommand = "{WORKER}"\n'
    for name in "ab":
        fleetwatch.configure(lab.config(names=[name]) + job)
        await fleetwatch("sweep")
        await until(lambda name=name: pids(lab, name))
        recover(fleetwatch)
    as_earlier_releases_left_it(lab)
    assert list(running(lab)) == ["a", "b"]

    configure(WORKER, mode="observe", size=1)
    assert (await fleetwatch("job", "stop", "llm")).code == 0
    assert running(lab) == {}


async def test_a_renamed_job_knows_its_command_as_an_earlier_release_left_it(
    lab, fleetwatch, configure
):
    await lab.add("a", "ec2")
    configure(WORKER)
    await fleetwatch("sweep")
    before = await until(lambda: running(lab))
    recover(fleetwatch)
    as_earlier_releases_left_it(lab)
    configure(WORKER, name="new")
    assert "`fleetwatch job stop llm` ends that" in (await fleetwatch("sweep")).out
    assert running(lab) == before
