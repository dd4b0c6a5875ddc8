"""What `wait` and `hosts` hand over: the host file, and what the other machines lack."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import parse_host
from fleetwatch.model import hostfile, names
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.hostfile import Format, Host
from fleetwatch.model.record import Record
from fleetwatch.model.text import plain
from fleetwatch.policy.gate import Scene, Tally
from fleetwatch.policy.standing import standing
from fleetwatch.reports import status_json
from fleetwatch.services.errors import UsageError


@dataclass(frozen=True, slots=True)
class HostList:
    """A fleet as `wait` or `hosts` last saw it."""

    scene: Scene
    tally: Tally
    exit_code: ExitCode
    summary: str
    notes: Sequence[str] = ()
    extra_json: Mapping[str, Any] = field(default_factory=dict)

    @property
    def handed_over(self) -> Sequence[Record]:
        """None, unless there are enough."""
        return self.tally.good if self.exit_code is ExitCode.OK else ()

    def explanation(self, *, with_lacks: bool) -> list[str]:
        lacking = lacks(self.tally, in_detail=True) if with_lacks else []
        return [*lacking, *self.notes, self.summary]

    def as_json(self, host_file: "HostFile") -> dict[str, Any]:
        scene, tally = self.scene, self.tally
        machines = [
            status_json.machine(standing(record, scene.situation(record)))
            | {"good": lack is None, "lacks": lack}
            for record, lack in (*((good, None) for good in tally.good), *tally.missing)
        ]
        return {
            **self.extra_json,
            "fleet": scene.fleet.name,
            "machines": machines,
            "hosts": [host.address for host in host_file.hosts(self)],
            "hostfile": str(host_file.path) if self.handed_over and host_file.path else None,
            "summary": self.summary,
            "exit_code": self.exit_code,
        }


@dataclass(frozen=True, slots=True)
class HostFile:
    """Where and how the hosts are to be written."""

    path: Path | None  # None: they are printed
    form: Format
    slots: int | None

    def check(self) -> None:
        """Before the wait, so that a slip of the finger does not cost twenty minutes."""
        if self.slots and self.form in (Format.PLAIN, Format.ANSIBLE):
            raise UsageError(f"the {self.form} format has no slots; add a --format such as openmpi")
        if self.path:
            with _beside(self.path):
                pass

    def hosts(self, found: HostList) -> list[Host]:
        return [self._host(record, found.scene.fleet) for record in found.handed_over]

    def text(self, found: HostList) -> str:
        return hostfile.render(self.hosts(found), self.form, found.scene.fleet.name)

    def write(self, found: HostList) -> None:
        if self.path and found.handed_over:
            _write(self.path, self.text(found))

    def _host(self, record: Record, fleet: Fleet) -> Host:
        host = hostfile.host_of(record, self.slots)
        assert host  # or it would not be good
        typed = parse_host(record.machine.private_address or "")
        return replace(host, user=typed.user or fleet.ssh.user, port=typed.port or fleet.ssh.port)


def lacks(tally: Tally, *, in_detail: bool = False) -> list[str]:
    """A line for each thing that is lacking, with the machines that lack it."""
    missing = [record for record, _ in tally.missing]
    label = names.labels([record.machine for record in (*tally.good, *missing)])
    lacking: dict[str, list[Record]] = {}
    for record, lack in tally.missing:
        lacking.setdefault(lack, []).append(record)
    lines = []
    for lack, records in lacking.items():
        causes = [
            finding.message
            for finding in records[0].findings or ()
            if finding.code == "ssh.unreachable"
        ]
        detail = f" ({plain(causes[0])})" if in_detail and causes and causes[0] not in lack else ""
        machines = names.ranges(label[record.machine.id] for record in records)
        lines.append(f"{machines}: {lack}{detail}")
    return lines


def _write(path: Path, text: str) -> None:
    with _beside(path) as (draft, target):
        with draft.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)


@contextmanager
def _beside(path: Path) -> Iterator[tuple[Path, Path]]:
    """A new file that can be renamed over the one meant, so that no reader sees half of it."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(plain(f"--hostfile {path} is not a plain file; name one"))
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".fleetwatch-{secrets.token_hex(8)}")
        draft.touch(exist_ok=False)
        try:
            yield draft, target
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        hint = "name a file in a folder that you may write to"
        message = f"--hostfile {path} cannot be written ({error.strerror}); {hint}"
        raise UsageError(plain(message, 1000)) from None
