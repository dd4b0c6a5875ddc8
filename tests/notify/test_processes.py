"""Real processes against the lab."""

import signal

from tests.notify.endpoints import SECRET
from tests.support.postgres import query
from tests.support.waiting import until

QUICK = 'gather = "200ms"\npatience = "1s"\n'
LIST = "DescribeInstances"


def deny_listings(lab):
    lab.fail(LIST, status=403, code="UnauthorizedOperation", times=None)


def configure(fleetwatch, lab, receiver, *names, top="", keys=QUICK, mode="observe"):
    channels = "".join(
        f'[[notify]]\nname = "{n}"\nurl = "{receiver.url(n)}"\n{keys}' for n in names
    )
    beat = f'heartbeat_url = "{receiver.url("beat")}"\n'
    fleetwatch.configure(top + beat + lab.config(mode=mode) + channels)


async def test_a_sweep_notifies_and_pings_and_a_dry_run_does_neither(lab, fleetwatch, receiver):
    await lab.add("a10-0", "ec2", spot=False)
    lab.break_gpu("a10-0")
    configure(fleetwatch, lab, receiver, "up", "down", keys='patience = "1ms"\n')
    receiver.answers["down"] = (503, {})

    assert (await fleetwatch("sweep", "--dry-run")).code == 1
    assert receiver.requests == []

    first = await fleetwatch("sweep")
    assert "a notification to down will be tried again: it answered 503" in first.err
    (message,) = receiver.got("up")
    assert message["counts"] == {"attention.unrepaired": 1}
    assert message["events"][0]["machine"] == "a10-0"

    sweeps = [first]

    async def has_tried_again():  # which no sweep does until the back-off has passed
        sweeps.append(await fleetwatch("sweep", "--quiet"))
        return len(receiver.got("down")) > 1

    await until(has_tried_again)
    assert "notifications to down keep failing" in sweeps[-1].err
    assert len(receiver.got("up")) == 1
    assert len(receiver.got("beat")) == len(sweeps)
    assert receiver.got("down")[0] == receiver.got("down")[1]

    deny_listings(lab)
    assert (await fleetwatch("sweep")).code == 3
    assert len(receiver.got("beat")) == len(sweeps)


async def test_a_message_outlives_a_dead_endpoint_and_kill_9(lab, fleetwatch, receiver):
    for number in range(2):
        await lab.add(f"a10-{number}", "ec2", spot=False)
    keys = f'{QUICK}events = ["action.planned"]\n'
    configure(fleetwatch, lab, receiver, "hook", keys=keys, mode="repair")
    await receiver.stop()
    first = await fleetwatch.daemon()
    lab.break_gpu("a10-0")
    await first.says("notifications to hook keep failing")
    await fleetwatch.logs("repair.succeeded")

    receiver.answers["hook"] = "hang"
    await receiver.start()
    await until(lambda: receiver.got("hook"))
    await first.says("the heartbeat URL answers again")
    killed = await first.end(signal.SIGKILL)
    assert killed.err.count("the heartbeat URL cannot be pinged") == 1

    receiver.answers.clear()
    second = await fleetwatch.daemon()
    await second.says("notifications to hook work again")
    assert receiver.got("hook")[0]["events"][0]["machine"] == "a10-0"
    assert len(receiver.got("hook")) >= 2
    assert all(message == receiver.got("hook")[0] for message in receiver.got("hook"))

    receiver.answers["hook"] = "hang"
    lab.break_gpu("a10-1")
    await until(lambda: "a10-1" in receiver.got("hook")[-1]["text"])
    deny_listings(lab)
    await fleetwatch.logs("fleet.unreachable")
    pings, calls = len(receiver.got("beat")), len(lab.calls)
    await until(lambda: sum(call.name == LIST for call in lab.calls[calls:]) >= 8)
    assert len(receiver.got("beat")) <= pings + 1
    ended = await second.end(signal.SIGTERM)
    assert ended.code == 0
    assert "Stopped." in ended.out

    stored = b"".join(path.read_bytes() for path in fleetwatch.state.rglob("*") if path.is_file())
    assert SECRET not in killed.out + killed.err + ended.out + ended.err
    assert SECRET.encode() not in stored


async def test_replicas_send_once_and_the_next_holder_carries_on(
    lab, fleetwatch, receiver, postgres_url
):
    for number in range(2):
        await lab.add(f"a10-{number}", "ec2", spot=False)
    configure(fleetwatch, lab, receiver, "hook", top=f'store = "{postgres_url}"\nlease = "3s"\n')
    holder = await fleetwatch.daemon()
    standby = await fleetwatch.start("run")
    await standby.says("is watching")

    def is_delivered():
        ((box,),) = query(postgres_url, "SELECT record FROM papers WHERE folder = %s", ["mailbox"])
        return '"outgoing":{' not in box

    lab.break_gpu("a10-0")
    await until(lambda: receiver.got("hook") and is_delivered())
    await holder.end(signal.SIGKILL)
    lab.break_gpu("a10-1")
    await until(lambda: "a10-1" in receiver.got("hook")[-1]["text"], within=60)
    told = [[event["machine"] for event in message["events"]] for message in receiver.got("hook")]
    assert told == [["a10-0"], ["a10-1"]]
