"""A file that the job keeps touching. Only the guest's clock is used, as ours may differ."""

from collections.abc import Iterator
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe, find, quote_path, with_symptom
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report
from fleetwatch.model.text import span


def probes(record: Record, fleet: Fleet) -> Iterator[Probe]:
    if fleet.heartbeat:
        script = f"stat -L -c %Y {quote_path(fleet.heartbeat)} && date +%s"
        yield Probe("the heartbeat", script, partial(_parse, fleet), share=1 / 3)


def _parse(fleet: Fleet, text: str, report: Report) -> Report:
    if (report.uptime or 0) < fleet.boot_grace + fleet.heartbeat_age:
        return report
    times = find(r"(\d{1,12})\n(\d{1,12})", text)
    if not times:
        problem = "is missing"
    elif int(times[0][2]) - int(times[0][1]) > fleet.heartbeat_age:
        problem = f"is over {span(fleet.heartbeat_age)} old"
    else:
        return report
    return with_symptom(report, "heartbeat.stale", f"its heartbeat {fleet.heartbeat} {problem}")
