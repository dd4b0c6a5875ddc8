"""Parse a steady part of one machine's probe only when its text has changed."""

import hashlib
from dataclasses import fields, replace
from typing import Any

from fleetwatch.guest.probe import Probe
from fleetwatch.model.report import Report

_BLANK = Report()


class Recall:
    __slots__ = ("_parts",)

    def __init__(self) -> None:
        self._parts: dict[str, tuple[bytes, dict[str, Any]]] = {}

    def parse(self, probe: Probe, text: str, report: Report) -> Report:
        if probe.gauges is None:
            return probe.parse(text, report)
        steady = probe.gauges.pattern.sub("", text)
        return probe.gauges.parse(text, self._parse_steady(probe, steady, report))

    def _parse_steady(self, probe: Probe, text: str, report: Report) -> Report:
        fingerprint = hashlib.sha256(text.encode()).digest()
        known, found = self._parts.get(probe.name, (b"", {}))
        if fingerprint != known:
            alone = probe.parse(text, _BLANK)
            found = {
                each.name: value
                for each in fields(Report)
                if (value := getattr(alone, each.name)) != getattr(_BLANK, each.name)
            }
            self._parts[probe.name] = fingerprint, found
        added: dict[str, Any] = {"symptoms": (*report.symptoms, *found.get("symptoms", ()))}
        return replace(report, **found | added)
