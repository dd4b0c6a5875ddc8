"""The host file, and the account of the machines that are not in it."""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fleetwatch.cli import document
from fleetwatch.cli.process import UsageError, say
from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import parse_host
from fleetwatch.model import hostfile, names
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.hostfile import Format, Host
from fleetwatch.model.record import Record
from fleetwatch.model.text import plain
from fleetwatch.policy.gate import Scene, Tally
from fleetwatch.policy.standing import standing


@dataclass(frozen=True, slots=True)
class Handover:
    path: Path | None
    form: Format
    slots: int | None
    as_json: bool

    def check(self) -> None:
        """Before the wait, so that a slip of the finger does not cost twenty minutes."""
        if self.slots and self.form in (Format.PLAIN, Format.ANSIBLE):
            raise UsageError(f"the {self.form} format has no slots; add a --format such as openmpi")
        if self.path:
            with _beside(self.path):
                pass

    def finish(
        self, scene: Scene, tally: Tally, code: ExitCode, notes: Sequence[str], **more: Any
    ) -> ExitCode:
        """The last of the notes is the summary."""
        hosts = [self._host(each, scene.fleet) for each in tally.good if code is ExitCode.OK]
        text = hostfile.render(hosts, self.form, scene.fleet.name)
        if self.as_json:
            more |= _document(scene, tally) | {"hosts": [host.address for host in hosts]}
        else:
            notes = [*lacks(tally, in_detail=True), *notes]
        say("\n".join(notes), sys.stderr)
        if hosts and self.path:
            _write(self.path, text)
        if self.as_json:
            written = str(self.path) if hosts and self.path else None
            more |= {"hostfile": written, "summary": notes[-1], "exit_code": code}
            say(json.dumps(more, indent=2))
        elif hosts and not self.path:
            say(text.rstrip("\n"))
        return code

    def _host(self, record: Record, fleet: Fleet) -> Host:
        host = hostfile.host_of(record, self.slots)
        assert host  # or it would not be good
        typed = parse_host(record.machine.private_address or "")
        return replace(host, user=typed.user or fleet.ssh.user, port=typed.port or fleet.ssh.port)


def lacks(tally: Tally, *, in_detail: bool = False) -> list[str]:
    """A line for each thing that is lacking, with the machines that lack it."""
    label = names.labels([r.machine for r in (*tally.good, *(r for r, _ in tally.missing))])
    lacking: dict[str, list[Record]] = {}
    for record, lack in tally.missing:
        lacking.setdefault(lack, []).append(record)
    lines = []
    for lack, records in lacking.items():
        causes = [f.message for f in records[0].findings or () if f.code == "ssh.unreachable"]
        detail = f" ({plain(causes[0])})" if in_detail and causes and causes[0] not in lack else ""
        lines.append(f"{names.ranges(label[r.machine.id] for r in records)}: {lack}{detail}")
    return lines


def _document(scene: Scene, tally: Tally) -> dict[str, Any]:
    machines = [
        document.machine(standing(record, scene.situation(record)))
        | {"good": lack is None, "lacks": lack}
        for record, lack in (*((each, None) for each in tally.good), *tally.missing)
    ]
    return {"fleet": scene.fleet.name, "machines": machines}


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
        cure = "name a file in a folder that you may write to"
        message = f"--hostfile {path} cannot be written ({error.strerror}); {cure}"
        raise UsageError(plain(message, 1000)) from None
