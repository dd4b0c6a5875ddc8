"""`fleetwatch check`: probe hosts once, with no config, cloud or state.

Each function imports its own work, so that --help stays quick.
"""

import gc
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.health import Finding, Symptom, Verdict, worst
from fleetwatch.model.text import count, plain

if TYPE_CHECKING:
    from fleetwatch.config.settings import Ssh

Results = Mapping[str, Sequence[Finding]]  # by host

_LARGEST_HOST_FILE = 4 << 20
_COLOURS = {
    Verdict.MOVE: "red",
    Verdict.REBOOT: "red",
    Verdict.UNKNOWN: "magenta",
    Verdict.WARN: "yellow",
    Verdict.HEALTHY: "green",
}


def check(
    hosts: Annotated[
        list[str] | None,
        typer.Argument(metavar="HOST...", help="host, user@host:port, or a range: gpu[01-16]."),
    ] = None,
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: as ~/.ssh/config says.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=65535, help="Default: the same.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="FILE", help="Default: the agent and ~/.ssh/config.")
    ] = None,
    bastion: Annotated[
        str | None,
        typer.Option(metavar="HOST", help="Reach them all through this user@host:port."),
    ] = None,
    hostfile: Annotated[
        str | None, typer.Option(metavar="FILE", help="One host a line; - is standard input.")
    ] = None,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="How long a host's probe may take. Default: 30s."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Judge some hosts over SSH, and change nothing. Needs no config.

    Exits 0 if all are healthy or only warn, 1 if any is not, 2 for bad usage.

    Example: fleetwatch check 'gpu[01-16]' ubuntu@10.1.0.4:2222
    """
    gc.set_threshold(100_000)  # start-up is most of a run, and makes little garbage

    from fleetwatch.cli.process import finish, say

    async def run() -> ExitCode:
        settings = _settings(user, port, key, bastion, timeout)
        found = await _probe(_hosts(hosts or (), hostfile), settings)
        results = dict(sorted(found.items(), key=lambda each: worst(each[1]).rank))
        code = ExitCode.OK if all(worst(f).is_fit for f in found.values()) else ExitCode.ATTENTION
        say(_document(results, code) if as_json else f"{_table(results)}\n{_summary(results)}")
        return code

    finish(run(), as_json=as_json)


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    from fleetwatch.cli.process import UsageError

    try:
        yield
    except OSError as error:
        cause = f"cannot be read ({error.strerror}); correct the path"
        raise UsageError(f"{plain(subject, 200)} {cause}") from None
    except ValueError as error:
        raise UsageError(f"{plain(subject, 200)} {error}") from None


def _hosts(typed: Sequence[str], hostfile: str | None) -> list[str]:
    from fleetwatch.cli.process import UsageError
    from fleetwatch.config.hosts import MOST_HOSTS, expand, read_host_file

    hosts: list[str] = []
    for text in typed:
        with _blaming(f'"{text}"'):
            hosts += expand(text)
    if hostfile is not None:
        with _blaming("standard input" if hostfile == "-" else hostfile):
            hosts += read_host_file(_content(hostfile))
    if not hosts:
        raise UsageError("no host was given; name some, or a file of them with --hostfile")
    hosts = list(dict.fromkeys(hosts))
    if len(hosts) > MOST_HOSTS:
        raise UsageError(f"that is more than {MOST_HOSTS:,} hosts; check the ranges, or split them")
    return hosts


def _content(name: str) -> bytes:
    with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
        content = file.read(_LARGEST_HOST_FILE + 1)
    if len(content) > _LARGEST_HOST_FILE:
        raise ValueError("is too large to be a host file; give one with a host on each line")
    return content


def _settings(
    user: str | None, port: int | None, key: str | None, bastion: str | None, timeout: str | None
) -> "Ssh":
    from fleetwatch.config.settings import Ssh
    from fleetwatch.config.values import parse_duration, parse_host
    from fleetwatch.ssh.keys import check_key

    settings = Ssh()
    changes: dict[str, object] = {"user": user, "port": port}
    if key is not None:
        changes["key"] = path = Path(os.path.expanduser(key))
        with _blaming(f"--key {key}"):
            path.open("rb").close()
            check_key(path)
    if bastion is not None:
        with _blaming(f"--bastion {bastion}"):
            parse_host(bastion)
        changes["bastion"] = bastion
    if timeout is not None:
        with _blaming(f"--timeout {timeout}"):
            changes["probe_timeout"] = seconds = parse_duration(timeout)
        changes["connect_timeout"] = min(seconds, settings.connect_timeout)
    return settings.model_copy(update=changes)


async def _probe(hosts: Sequence[str], settings: "Ssh") -> Results:
    import asyncio

    from fleetwatch.config.fleets.static import StaticFleet
    from fleetwatch.guest.prober import SshProber
    from fleetwatch.model.machine import Machine, Power
    from fleetwatch.model.record import Record
    from fleetwatch.policy.diagnose import diagnose_alone
    from fleetwatch.ssh.client import SshClient
    from fleetwatch.ssh.known_hosts import KnownHosts

    fleet = StaticFleet(name="check", cloud="static", hosts=tuple(hosts), ssh=settings)
    known = KnownHosts(settings)
    prober = SshProber(SshClient(known))

    def with_our_cure(symptom: Symptom, host: str) -> Symptom:
        if symptom.code != "ssh.host_key_changed":
            return symptom
        cause, _, _repin = symptom.message.partition("; ")  # `repin` needs a store
        return replace(symptom, message=f"{cause}; {known.cure(host)}")

    async def judge(host: str) -> Sequence[Finding]:
        machine = Machine(host, host, "static", host, Power.RUNNING, private_address=host)
        report = await prober.probe(Record(fleet.name, machine), fleet)
        prober.forget(host)
        symptoms = tuple(with_our_cure(each, host) for each in report.symptoms)
        return diagnose_alone(replace(report, symptoms=symptoms))

    return dict(zip(hosts, await asyncio.gather(*map(judge, hosts)), strict=True))


def _document(results: Results, code: ExitCode) -> str:
    machines = [
        {"name": host, "verdict": worst(found), "findings": [each.as_json() for each in found]}
        for host, found in results.items()
    ]
    return json.dumps({"machines": machines, "exit_code": code}, indent=2)


def _table(results: Results) -> str:
    from rich.text import Text

    from fleetwatch.reports.terminal.layout import painted

    host_width, verdict_width = max(map(len, ("HOST", *results))) + 2, len("VERDICT") + 2
    next_line = "\n" + " " * (host_width + verdict_width)
    rows = [Text(f"{'HOST':{host_width}}{'VERDICT':{verdict_width}}FINDINGS")]
    for host, findings in results.items():
        verdict = worst(findings)
        row = Text.assemble(
            host.ljust(host_width),
            (verdict.ljust(verdict_width), _COLOURS[verdict]),
            next_line.join(plain(each.sentence, 1000) for each in findings),
        )
        row.rstrip()
        rows.append(row)
    return painted(rows)  # unwrapped, so that a cure can be pasted


def _summary(results: Results) -> str:
    verdicts = Counter(map(worst, results.values()))
    tally = (f"{verdicts[each]:,} {each}" for each in reversed(Verdict) if verdicts[each])
    return f"{count(len(results), 'host')}: {', '.join(tally)}"
