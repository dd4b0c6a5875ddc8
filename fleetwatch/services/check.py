"""`check`: probe hosts once, with no config, cloud or state."""

import asyncio
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from fleetwatch.config.hosts import MOST_HOSTS, expand, read_host_file
from fleetwatch.config.settings import Fleet, Ssh
from fleetwatch.config.values import parse_duration, parse_host
from fleetwatch.guest.prober import SshProber
from fleetwatch.model.health import Finding, Symptom, worst
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.record import Record
from fleetwatch.model.text import plain
from fleetwatch.policy.diagnose import diagnose_alone
from fleetwatch.services.errors import UsageError
from fleetwatch.ssh.client import SshClient
from fleetwatch.ssh.keys import check_key
from fleetwatch.ssh.known_hosts import KnownHosts

_LARGEST_HOST_FILE = 4 << 20


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot be read ({error.strerror}); correct the path"
        raise UsageError(f"{plain(subject, 200)} {cause}") from None
    except ValueError as error:
        raise UsageError(f"{plain(subject, 200)} {error}") from None


def hosts_given(typed: Sequence[str], hostfile: str | None) -> list[str]:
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


def ssh_settings(
    user: str | None, port: int | None, key: str | None, bastion: str | None, timeout: str | None
) -> Ssh:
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


async def probe(hosts: Sequence[str], settings: Ssh) -> dict[str, Sequence[Finding]]:
    """The findings of each host, worst first."""
    fleet = Fleet(name="check", cloud="", ssh=settings)
    known = KnownHosts(settings)
    prober = SshProber(SshClient(known))

    def with_our_hint(symptom: Symptom, host: str) -> Symptom:
        if symptom.code != "ssh.host_key_changed":
            return symptom
        cause, _, _repin = symptom.message.partition("; ")  # `repin` needs a store
        return replace(symptom, message=f"{cause}; {known.cure(host)}")

    async def judge(host: str) -> Sequence[Finding]:
        machine = Machine(host, host, "", host, Power.RUNNING, private_address=host)
        report = await prober.probe(Record(fleet.name, machine), fleet)
        prober.forget(host)
        symptoms = tuple(with_our_hint(symptom, host) for symptom in report.symptoms)
        return diagnose_alone(replace(report, symptoms=symptoms))

    found = zip(hosts, await asyncio.gather(*map(judge, hosts)), strict=True)
    return dict(sorted(found, key=lambda pair: worst(pair[1]).rank))
