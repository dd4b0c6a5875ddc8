"""`check`: probe hosts once, with no config, cloud or state."""

import asyncio
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from fleetwatch.config.hosts import MOST_HOSTS, expand_hosts, names_too_many, read_host_file
from fleetwatch.config.settings import Fleet, SshSettings
from fleetwatch.config.values import (
    parse_duration,
    parse_host,
)
from fleetwatch.guest.prober import SshProber
from fleetwatch.model.health import Finding, Symptom, worst_verdict
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy.diagnose import diagnose_alone
from fleetwatch.services import UsageError
from fleetwatch.ssh.client import SshClient
from fleetwatch.ssh.client_keys import check_key
from fleetwatch.ssh.host_keys import KnownHosts
from fleetwatch.util.text import plain

_LARGEST_HOST_FILE = 4 << 20
_TOO_MANY = f"that is more than {MOST_HOSTS:,} hosts; check the ranges, or split them"


def hosts_given(typed: Sequence[str], hostfile: str | None) -> list[str]:
    if names_too_many(typed):
        raise UsageError(_TOO_MANY)
    hosts: list[str] = []
    for text in typed:
        with _as_usage_error(f'"{text}"'):
            hosts += expand_hosts(text)
    if hostfile is not None:
        with _as_usage_error("standard input" if hostfile == "-" else hostfile):
            hosts += read_host_file(_read_host_file(hostfile))
    if not hosts:
        raise UsageError("no host was given; name some, or a file of them with --hostfile")
    hosts = list(dict.fromkeys(hosts))
    if len(hosts) > MOST_HOSTS:
        raise UsageError(_TOO_MANY)
    return hosts


def ssh_settings(
    user: str | None, port: int | None, key: str | None, bastion: str | None, timeout: str | None
) -> SshSettings:
    settings = SshSettings()
    changes: dict[str, object] = {"user": user, "port": port}
    if key is not None:
        changes["key"] = path = Path(os.path.expanduser(key))
        with _as_usage_error(f"--key {key}"):
            path.open("rb").close()
            check_key(path)
    if bastion is not None:
        with _as_usage_error(f"--bastion {bastion}"):
            parse_host(bastion)
        changes["bastion"] = bastion
    if timeout is not None:
        with _as_usage_error(f"--timeout {timeout}"):
            changes["probe_timeout"] = seconds = parse_duration(timeout)
        changes["connect_timeout"] = min(seconds, settings.connect_timeout)
    return settings.model_copy(update=changes)


async def probe_hosts(hosts: Sequence[str], settings: SshSettings) -> dict[str, Sequence[Finding]]:
    """The findings of each host, worst first."""
    fleet = Fleet(name="check", cloud="", ssh=settings)
    known = KnownHosts(settings)
    prober = SshProber(SshClient(known))

    def with_our_hint(symptom: Symptom, host: str) -> Symptom:
        if symptom.code != "ssh.host_key_changed":
            return symptom
        from fleetwatch.services.wording import split_hint  # it loads the clouds, which is slow

        cause, _ = split_hint(symptom.message)  # drop the `repin` hint: `check` has no store
        return replace(symptom, message=f"{cause}; {known.hint(host)}")

    async def judge(host: str) -> Sequence[Finding]:
        machine = Machine(host, host, "", host, Power.RUNNING, private_address=host)
        report = await prober.probe(MachineRecord(fleet.name, machine), fleet)
        prober.forget(host)
        symptoms = tuple(with_our_hint(symptom, host) for symptom in report.symptoms)
        return diagnose_alone(replace(report, symptoms=symptoms))

    found = zip(hosts, await asyncio.gather(*map(judge, hosts)), strict=True)
    return dict(sorted(found, key=lambda pair: worst_verdict(pair[1]).rank))


def _read_host_file(name: str) -> bytes:
    with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
        content = file.read(_LARGEST_HOST_FILE + 1)
    if len(content) > _LARGEST_HOST_FILE:
        raise ValueError("is too large to be a host file; give one with a host on each line")
    return content


@contextmanager
def _as_usage_error(subject: str) -> Iterator[None]:
    """Report a bad value or an unreadable file, under the name that the person gave it."""
    try:
        yield
    except OSError as error:
        cause = f"cannot be read ({error.strerror}); correct the path"
        raise UsageError(f"{plain(subject, 200)} {cause}") from None
    except ValueError as error:
        raise UsageError(f"{plain(subject, 200)} {error}") from None
