"""What was typed, checked before any machine is touched, and made into each machine's command."""

import re
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Self

from fleetwatch.guest import parcel
from fleetwatch.guest.command import Command, new_folder
from fleetwatch.model.placeholders import Placeholders, named_in
from fleetwatch.model.text import plain
from fleetwatch.services.errors import UsageError
from fleetwatch.util.decoding import decode

_LONGEST_SCRIPT = 1 << 20
_SHELL = re.compile(r"(?:^|[/ ])(?:ba|da|a|k|z)?sh(?:\s|$)")


@dataclass(frozen=True, slots=True)
class Request:
    line: str  # for the shell or, with a script, its arguments
    script: str | None
    title: str  # for the log, which must not get a secret among the arguments

    @classmethod
    def read(cls, words: Sequence[str], script: Path | None, copies: bool) -> Self:
        if script:
            return cls(shlex.join(words), _read_script(script), plain(script.name, 60))
        # One argument is a line for the shell. Several are the very words that were typed.
        line = words[0] if len(words) == 1 else shlex.join(words)
        if not (line.strip() or copies):
            raise UsageError("there is nothing to run; put the command after --, or give --script")
        program = re.match(r"\s*([\w./-]+)(?:\s|$)", line)
        return cls(line, None, program[1] if program else "a command" if line else "a copy")

    def for_machine(self, place: Placeholders, hosts: str) -> Command:
        folder = new_folder()
        place = replace(place, hostfile=f"{folder}/hosts")
        line, files = place.expand(self.line), {"hosts": hosts}
        if self.script is not None:
            # Its interpreter is called by name, since /tmp may not allow programs.
            first = self.script.partition("\n")[0]
            named = first[2:].strip() if first.startswith("#!") else ""
            interpreter = shlex.join(named.split(maxsplit=1)) or '"$0"'
            # In another language, `{rank}` may well be that language's own.
            is_shell = not named or _SHELL.search(named)
            files["script"] = place.expand(self.script) if is_shell else self.script
            line = f"exec {interpreter} {folder}/script {line}"
        needs_files = self.script is not None or "hostfile" in named_in(self.line)
        return Command(line, place.variables, folder, files, needs_files)


@contextmanager
def packed(paths: Sequence[Path]) -> Iterator[IO[bytes] | None]:
    if not paths:
        yield None
        return
    names = [parcel.name_of(path) for path in paths]
    for path, name in zip(paths, names, strict=True):
        if not name or names.count(name) > 1:
            raise UsageError(plain(f"--copy {path} has no name of its own; copy it separately"))
        if path.is_fifo() or path.is_char_device() or path.is_block_device() or path.is_socket():
            raise UsageError(plain(f"--copy {path} is no file or folder; save it to a file first"))
    with tempfile.TemporaryFile() as archive:
        try:
            parcel.pack(paths, archive)
        except OSError as error:
            what = error.filename or f"the archive in {tempfile.gettempdir()}"
            raise UsageError(plain(f"--copy failed on {what}: {error.strerror or error}")) from None
        yield archive


def _read_script(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_LONGEST_SCRIPT + 1)
    except OSError as error:
        message = f"--script {path} cannot be read ({error.strerror}); correct the path"
        raise UsageError(plain(message)) from None
    not_text = UsageError(plain(f"--script {path} is no text of up to 1 MiB; send it with --copy"))
    try:
        text = decode(raw, "surrogateescape")  # so that the guest gets any stray bytes as they are
    except UnicodeDecodeError:
        raise not_text from None
    if len(raw) > _LONGEST_SCRIPT or "\0" in text:
        raise not_text
    text = text.replace("\r\n" if "\n" in text else "\r", "\n")
    if not text.strip():
        raise UsageError(plain(f"--script {path} is empty; name another"))
    return text
