"""A queue's night with no [[job]]: a real HTTP queue, real workers, and the daemon."""

import shlex
import signal
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from fleetwatch.model.events import timestamp
from fleetwatch.reports.times import seconds_of
from tests.support.waiting import until

IDLE_AFTER = 3


class Queue:
    """Its tasks end when the test says so. A worker's GPU is in use while it has one."""

    def __init__(self, lab):
        self.lab, self.waiting, self.running = lab, 0, set()
        self.server = TestServer(web.Application())
        self.server.app.add_routes([web.get("/waiting", self.count), web.get("/take", self.take)])

    async def count(self, request):
        return web.Response(text=str(self.waiting))

    async def take(self, request):
        worker = request.query["worker"]
        if self.waiting and worker not in self.running:
            self.waiting -= 1
            self.running.add(worker)
            self.lab.set_work(worker, 90)
        return web.Response()

    def finish_tasks(self):
        while self.running:
            self.lab.set_work(self.running.pop(), None)


def seconds_in_doubt(events, since):
    """A machine gains or loses its host at some time between our call and our seeing its effect."""
    signs = {"action.started": -1, "action.succeeded": 1}
    calls = [event for event in events if event["event"] in signs]
    calls = [event for event in calls if seconds_of(event["ts"]) >= since]
    assert sum(signs[event["event"]] for event in calls) == 0
    return sum(signs[event["event"]] * seconds_of(event["ts"]) for event in calls)


async def test_the_fleet_stops_when_the_queue_empties_and_works_when_it_fills(lab, fleetwatch):
    vms = [await lab.add(name, "ec2") for name in ("a", "b")]
    queue = Queue(lab)
    async with queue.server as server:
        url = shlex.quote(str(server.make_url("")))
        worker = f'while sleep 0.5; do curl -s {url}/take?worker="$FLEETWATCH_MACHINE"; done'
        keys = {
            "idle_after": f"{IDLE_AFTER}s",
            "on_idle": "down",
            "restart_if": f'n=$(curl -fsS {url}/waiting) || exit 2; test "$n" -gt 0',
            "ready": f"({worker}) >/dev/null 2>&1 &",
            "hourly_price": 3600.0,
        }
        fleetwatch.configure(lab.config(interval="0.5s", **keys))

        async def all_are_stopped(times):
            await until(lambda: stops() == times * len(vms), within=60)
            assert not any(vm.allocated for vm in vms)

        def stops():
            wanted = {"event": "action.succeeded", "action": "stop"}.items()
            return sum(wanted <= event.items() for event in fleetwatch.events)

        daemon = await fleetwatch.daemon()
        await all_are_stopped(times=1)
        status = await fleetwatch("status", "--json")
        assert (status.code, status.machines["a"]["stopped_for_idleness"]) == (0, True)

        since, queue.waiting = time.time(), len(vms)
        await until(lambda: len(queue.running) == len(vms), within=60)
        began = time.time()
        await until(lambda: time.time() > began + 2 * IDLE_AFTER)
        assert all(vm.allocated for vm in vms)  # the queue is empty, but they work
        queue.finish_tasks()
        finished = time.time()
        await all_are_stopped(times=2)
        report = await fleetwatch("report", "--json", "--since", timestamp(since))
        await daemon.end(signal.SIGTERM)

    total, now = report.json["total"], time.time()
    billed = sum(vm.billed_hours(since, now) for vm in vms)
    assert all(len(vm.host_changes) == 4 for vm in vms)
    # These delays grow with the computer's load, and over a real night they are nothing.
    # tests/reports/test_bill.py holds a whole night to 2% with no allowance for them.
    within = {"rel": 0.02, "abs": seconds_in_doubt(fleetwatch.events, since)}  # a second costs 1
    assert total["total_cost_estimate"] == pytest.approx(billed * 3600, **within)
    found_idle = [event for event in fleetwatch.events if event["event"] == "machine.idle"]
    unused_at = {
        event["machine"]: seconds_of(event["ts"]) - event["evidence"]["idle_s"]
        for event in found_idle
    }
    assert min(unused_at.values()) > finished - 1
    idle = sum(vm.billed_hours(unused_at[vm.name], now) for vm in vms)
    assert total["idle_cost_estimate"] == pytest.approx(idle * 3600, **within)
    assert total["idle_cost_estimate"] >= IDLE_AFTER * len(vms)
