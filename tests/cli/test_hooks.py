"""The user's commands, run by real processes over real SSH."""

import json
import os
import signal
from contextlib import asynccontextmanager
from itertools import count

import pytest
from aiohttp import web

from tests.cli.helpers import is_alive
from tests.support.waiting import until


def hooks_and_actions(fleetwatch):
    return [
        f"{event['event']} {event.get('hook') or event['action']}"
        for event in fleetwatch.events
        if event["event"].startswith(("hook.", "action.started"))
    ]


@asynccontextmanager
async def serving(answer):
    async def handle(request):
        return answer(request)

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@pytest.mark.parametrize(
    ("drain", "event", "reason"),
    [
        ("true", "hook.succeeded", "drain exited 0"),
        ("exit 124", "hook.failed", "drain exited 124"),
        ("trap '' TERM; sleep 600", "hook.failed", "drain was ended after 2 s"),
    ],
)
async def test_a_move_follows_the_drain_however_that_ends(lab, fleetwatch, drain, event, reason):
    vm = await lab.add("a", bad=True)
    await lab.add("fine")
    fleetwatch.configure(lab.config(drain=f"echo bye; {drain}", ready="true", hook_timeout="2s"))
    assert (await fleetwatch("sweep")).code == 0
    assert vm.healthy
    assert hooks_and_actions(fleetwatch) == [
        f"{event} drain",
        "action.started stop",
        "action.started start",
        "hook.succeeded ready",
    ]
    (drained,) = await fleetwatch.logs(event, hook="drain")
    assert drained["reason"] == reason
    assert drained["evidence"]["output"].startswith("bye")


async def test_a_failing_ready_is_reported_and_may_then_leave_a_worker_running(lab, fleetwatch):
    await lab.add("a", bad=True)
    fleetwatch.configure(lab.config(ready="echo no scratch disk >&2; exit 7"))
    result = await fleetwatch("sweep")
    assert result.code == 1
    assert "not ready for work: its ready hook exited 7" in result.out
    (failed,) = await fleetwatch.logs("hook.failed")
    assert failed["evidence"] == {"status": 7, "output": "no scratch disk"}

    fleetwatch.configure(lab.config(ready="sleep 170 & echo $! > worker", hook_timeout="10m"))
    result = await fleetwatch("up", "a")
    worker = int((lab.sysroot("a") / "home/worker").read_text())
    assert is_alive(worker)
    os.kill(worker, signal.SIGKILL)
    assert result.code == 0
    assert "ready exited 0" in result.out


async def test_restart_if_keeps_a_machine_off_until_there_is_work(lab, fleetwatch):
    await lab.add("a")
    fleetwatch.configure(lab.config(restart_if='test -e "work-for-$FLEETWATCH_MACHINE"'))
    daemon = await fleetwatch.daemon()
    await lab.evict("a")
    await daemon.says("restart_if said no")
    assert lab.actions == []
    (fleetwatch.folder / "work-for-a").touch()
    await fleetwatch.logs("action.succeeded", action="start")


async def test_on_event_gets_each_event_in_order_but_none_from_a_dry_run(lab, fleetwatch):
    await lab.add("a", bad=True)
    variables = "$FLEETWATCH_SEQ $FLEETWATCH_EVENT $FLEETWATCH_MACHINE $FLEETWATCH_MODE"
    fleetwatch.configure(lab.config(on_event=f'cat >> json; echo "{variables}" >> variables'))
    await fleetwatch("sweep", "--dry-run")
    assert not (fleetwatch.folder / "json").exists()

    assert (await fleetwatch("sweep")).code == 0
    events = [event for event in fleetwatch.events if event.get("hook") != "on_event"]
    assert events[-1]["event"] == "repair.succeeded"
    assert list(map(json.loads, (fleetwatch.folder / "json").read_text().splitlines())) == events
    assert (fleetwatch.folder / "variables").read_text().splitlines() == [
        f"{event['seq']} {event['event']} a repair" for event in events
    ]


async def test_an_event_is_handed_over_again_if_the_daemon_stops_meanwhile(lab, fleetwatch):
    await lab.add("a", bad=True)
    hook = "echo $FLEETWATCH_SEQ >> seen; [ -e pid ] || { echo $$ > pid; exec sleep 170; }"
    fleetwatch.configure(lab.config(on_event=hook, on_event_for=["action.planned"]))
    daemon = await fleetwatch.start("run")
    await fleetwatch.logs("repair.succeeded")  # the hook that hangs has not delayed it
    await daemon.end(signal.SIGTERM)
    await until(lambda: not is_alive(int((fleetwatch.folder / "pid").read_text())))
    await fleetwatch("sweep")
    (planned,) = await fleetwatch.logs("action.planned")
    assert (fleetwatch.folder / "seen").read_text() == f"{planned['seq']}\n" * 2


async def test_a_name_or_a_reason_stays_text(lab, fleetwatch):
    name = "a'; touch oops; '$(touch oops)`touch oops`\" {0} \\"
    await lab.add(name, "ec2", bad=True)
    keep = 'printf "%s\\n" "$FLEETWATCH_MACHINE" "$FLEETWATCH_REASON" >> told'
    fleetwatch.configure(lab.config(drain=keep, ready="true", on_event=keep))
    assert (await fleetwatch("sweep")).code == 0
    await fleetwatch("hold", name, "--reason", name)
    await fleetwatch("sweep")
    assert (lab.sysroot(name) / "home/told").read_text().splitlines()[0] == name
    *_, machine, reason = (fleetwatch.folder / "told").read_text().splitlines()
    assert (machine, reason.partition(": ")[2]) == (name, name)
    assert not list(fleetwatch.folder.rglob("oops"))


async def test_an_eviction_notice_drains_and_its_withdrawal_readies(lab, fleetwatch):
    await lab.add("a")
    notices = []
    async with serving(lambda _: web.json_response({"Events": notices})) as url:
        hooks = {"drain": "echo $FLEETWATCH_CODE", "ready": "true"}
        fleetwatch.configure(lab.config(notices="azure", metadata_url=url, **hooks))
        await fleetwatch.daemon()
        notices.append({"EventId": "1", "EventType": "Preempt", "Resources": ["a"]})
        (drained,) = await fleetwatch.logs("hook.succeeded", hook="drain")
        notices.clear()
        await fleetwatch.logs("hook.succeeded", hook="ready")
    assert drained["evidence"]["output"] == "notice.eviction"
    assert hooks_and_actions(fleetwatch) == ["hook.succeeded drain", "hook.succeeded ready"]
    assert lab.actions == []


@pytest.mark.parametrize("source", ["url", "command"])
async def test_the_queue_shows_which_worker_fails_fast(lab, fleetwatch, source):
    for name in "abcd":
        await lab.add(name)
    failures = count(0, 50)

    def stats(_):
        return web.json_response({"failed": {"a": 1, "b": next(failures), "c": 0, "d": 2}})

    async with serving(stats) as url:
        queue = {
            "url": f'url = "{url}/stats"\npath = "failed"',
            "command": "command = 'echo >> reads; echo a 1; echo b $(wc -l < reads)00'",
        }[source]
        fleetwatch.configure(f'{lab.config()}[fleet.queue]\ncounts = "failed"\n{queue}\n')
        await fleetwatch.daemon()
        (warned,) = await fleetwatch.logs("machine.verdict", verdict="warn")
    assert (warned["machine"], warned["code"], lab.actions) == ("b", "work.fails_fast", [])
