"""Ask nvidia-smi for its report."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.guest import nvidia
from fleetwatch.guest.nvidia.card import percent
from fleetwatch.guest.probe import Gauges, Loss, Probe, find, with_symptom
from fleetwatch.guest.probes import nvlink, smi_script
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report
from fleetwatch.model.text import span

_SHARE = 2 / 3
_GAUGES = re.compile(r"<gpu_util>[0-9]{1,3} %</gpu_util>|\ntook [0-9]{1,9}(?:\nage [0-9]{1,9})?$")
_TIMES = re.compile(r"\ntook ([0-9]{1,9})(?:\nage ([0-9]{1,9}))?$")
_UTILIZATION = re.compile(r"<utilization>\s*<gpu_util>([^<]*)<")


def probes(record: Record, fleet: Fleet) -> Iterator[Probe]:
    if fleet.gpus != 0:
        yield probe(fleet)


def probe(fleet: Fleet) -> Probe:
    seconds = math.ceil(fleet.ssh.probe_timeout * _SHARE)
    return Probe(
        "nvidia-smi",
        smi_script.build(seconds),
        _parse,
        partial(_lost, seconds),
        share=_SHARE,
        max_bytes=1_000_000,
        then=nvlink.PROBE,
        gauges=Gauges(_GAUGES, _parse_gauges),
    )


def is_due_soon(report: Report) -> bool:
    """Whether the report lacks the GPUs only because nvidia-smi is as slow as it was last time."""
    return any(
        symptom.evidence.get("running_s", math.inf)
        < min(2 * symptom.evidence.get("usual_s", 0), smi_script.HUNG_AFTER)
        for symptom in report.symptoms
    )


def completed(report: Report, later: Report) -> Report:
    """With what a later probe of this part alone has found."""
    others = (symptom for symptom in report.symptoms if symptom.code != "smi.timeout")
    return replace(
        report,
        gpus=later.gpus,
        gpus_age=later.gpus_age,
        smi_took=later.smi_took,
        symptoms=(*later.symptoms, *others),
    )


def _parse(text: str, report: Report) -> Report:
    output, _, last = text.strip().rpartition("\n")
    if (output, last) == ("", "absent"):
        return replace(report, has_smi=False)
    if exited := re.fullmatch(r"exit (\d{1,3})", last, re.ASCII):
        return nvidia.read(output, int(exited[1]), report)
    if not output and (running := find(r"running (\d{1,9}) (\d{1,9})( hung)?", last)):
        seconds, usual, hung = running[0].groups()
        if not hung:
            return _still_running(int(seconds), report, usual_s=int(usual))
        message = f"nvidia-smi has hung for {span(smi_script.HUNG_AFTER)} or more"
        return with_symptom(_still_running(int(seconds), report), "smi.hung", message)
    return with_symptom(report, "smi.incomplete", "nvidia-smi's report is cut off")


def _parse_gauges(text: str, report: Report) -> Report:
    if times := _TIMES.search(text[-40:]):
        report = replace(report, smi_took=int(times[1]), gpus_age=int(times[2] or 0))
    uses = [_UTILIZATION.search(card) for card in text.split("</gpu>")[:-1]]
    if report.gpus is None or len(uses) != len(report.gpus):
        return report
    gpus = (
        replace(gpu, utilization=percent(use[1]) if use else None)
        for gpu, use in zip(report.gpus, uses, strict=True)
    )
    return replace(report, gpus=tuple(gpus))


def _lost(seconds: int, loss: Loss, report: Report) -> Report:
    if loss in (Loss.TIMED_OUT, Loss.STUCK):
        return _still_running(seconds, report)
    if loss is Loss.CANNOT_RUN:
        return with_symptom(report, "probe.incomplete", f"the probe {loss}")
    return with_symptom(report, "smi.incomplete", f"nvidia-smi's report {loss}")


def _still_running(seconds: int, report: Report, **evidence: int) -> Report:
    message = f"nvidia-smi has not finished after {span(seconds)}"
    return with_symptom(report, "smi.timeout", message, running_s=seconds, **evidence)
