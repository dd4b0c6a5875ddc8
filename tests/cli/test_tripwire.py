"""The daemon hears of a guest's fault between two probes."""

import signal

XID = "NVRM: Xid (PCI:0000:00:1e): 79, pid=1, GPU has fallen off the bus."


async def test_the_daemon_acts_on_a_line_and_on_a_drop_long_before_its_next_poll(lab, fleetwatch):
    for name in ("faulty", "evicted"):
        await lab.add(name)
    fleetwatch.configure(lab.config(interval="10d"))
    daemon = await fleetwatch.daemon()
    lab.log_kernel("faulty", XID)
    await fleetwatch.logs("repair.succeeded", machine="faulty")
    await lab.evict("evicted")
    await fleetwatch.logs("action.succeeded", machine="evicted", action="start")
    assert (await daemon.end(signal.SIGTERM)).err == ""
