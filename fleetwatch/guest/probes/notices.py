"""The cloud's warnings, which only the guest can read. They are never acknowledged."""

import json
import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import NoAnswer, Probe, assign, find_lines, with_symptom
from fleetwatch.model.health import ProbeResult
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.util.text import plain

# Both tools print the status line before the body. BusyBox's wget cannot PUT.
_FETCH = r"""
unset http_proxy https_proxy all_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY
if command -v curl >/dev/null; then
    fetch() { curl -q -s -i --noproxy '*' -m "$seconds" -H "$2" ${3:+-X "$3"} "$url/$1"; }
else
    fetch() {
        timeout "$seconds" wget -q -S -t 1 -Y off -O - --header "$2" ${3:+--method="$3"} \
            "$url/$1" 2>&1
    }
fi
show() { fetch "$2" "$header" | head -c 30000 | tr -d '\r' | sed "s/^/$1 /"; echo; }
"""
_AZURE = """
header='Metadata: true'
show events 'metadata/scheduledevents?api-version=2020-07-01'
"""
_AZURE_NAME = "show name 'metadata/instance/compute/name?api-version=2021-02-01&format=text'"
_EC2 = r"""
token=$(fetch latest/api/token 'X-aws-ec2-metadata-token-ttl-seconds: 60' PUT | tail -n 1)
case $token in *[!A-Za-z0-9_=+/.-]*) token= ;; esac
header="X-aws-ec2-metadata-token: $token"
show action latest/meta-data/spot/instance-action
show rebalance latest/meta-data/events/recommendations/rebalance
"""
_AZURE_ENDINGS = ("Preempt", "Terminate")  # either calls for `drain`


def notice_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    if not fleet.reads_notices:
        return
    script = assign(url=fleet.metadata_url, seconds=math.ceil(fleet.ssh.probe_timeout / 10))
    if fleet.notices == "ec2":
        yield Probe("notices", script + _FETCH + _EC2, _parse_ec2, _unanswered, max_bytes=80_000)
        return
    # A static host's name is only an address, so ask the metadata service.
    name = record.machine.name if fleet.has_cloud else None
    script += _FETCH + _AZURE + ("" if name else _AZURE_NAME)
    yield Probe("notices", script, partial(_parse_azure, name), _unanswered, max_bytes=80_000)


def _parse_azure(name: str | None, text: str, result: ProbeResult) -> ProbeResult:
    status, body = _http_answer("events", text)
    events = _json_object(body).get("Events") if status == 200 else None
    if not isinstance(events, list):
        return _unreadable(status, result)
    if name is None:
        status, name = _http_answer("name", text)
        if status != 200:
            return _unreadable(status, result)
    for event in [event for event in events if _names_machine(event, name)][:8]:
        kind, when = _field(event, "EventType"), _field(event, "NotBefore")
        code = "notice.eviction" if kind in _AZURE_ENDINGS else "notice.maintenance"
        message = f"Azure has scheduled a {kind} for {when}" if when else f"Azure began a {kind}"
        if kind == "Terminate":
            message = f"Azure will delete it at {when}" if when else "Azure is deleting it"
        result = with_symptom(result, code, message, id=_field(event, "EventId"), at=when)
    return result


def _names_machine(event: object, name: str) -> bool:
    """Whether the event is for this VM, not another in its availability set or placement group."""
    resources = event.get("Resources") if isinstance(event, dict) else None
    return isinstance(resources, list) and any(
        str(resource).lower() in (name.lower(), f"_{name.lower()}") for resource in resources
    )


def _parse_ec2(text: str, result: ProbeResult) -> ProbeResult:
    status, body = _http_answer("action", text)
    notice = _json_object(body) if status == 200 else {}
    if action := _field(notice, "action"):
        when = _field(notice, "time")
        result = with_symptom(result, "notice.eviction", f"EC2 will {action} it at {when}", at=when)
    elif status != 404:
        return _unreadable(status, result)
    status, body = _http_answer("rebalance", text)
    if status == 200 and (when := _field(_json_object(body), "noticeTime")):
        message = f"EC2 has seen a raised risk of interruption since {when}"
        return with_symptom(result, "notice.rebalance", message, at=when)
    return result if status == 404 else _unreadable(status, result)


def _http_answer(request: str, text: str) -> tuple[int | None, str]:
    """The status, and the body if it is a JSON object or one line."""
    lines = [line[1] for line in find_lines(f"{request} (.*)", text)]
    status = re.match(r"\s*HTTP/[\d.]+ (\d{3})", lines[0], re.ASCII) if lines else None
    if status is None:
        return None, ""
    start = next((at for at, line in enumerate(lines) if line.lstrip().startswith("{")), -1)
    return int(status[1]), "\n".join(lines[start:]).strip()


def _json_object(body: str) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _field(document: dict[str, Any], key: str) -> str:
    value = document.get(key)
    return plain(value, 60) if isinstance(value, str) else ""


def _unreadable(status: int | None, result: ProbeResult) -> ProbeResult:
    if status is None:
        cause = "did not answer; check metadata_url, and that it has curl or wget"
    else:
        cause = "gave an answer that is not a notice" if status == 200 else f"answered {status}"
    return with_symptom(result, "notice.unreadable", f"its metadata service {cause}")


def _unanswered(why: NoAnswer, result: ProbeResult) -> ProbeResult:
    return with_symptom(result, "notice.unreadable", f"the probe of its notices {why}")
