"""A config's text, and its way to a file that did not exist."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fleetwatch import clouds
from fleetwatch.clouds.discovery import Keys
from fleetwatch.model.text import plain
from fleetwatch.services.errors import UsageError
from fleetwatch.services.init.proposals import Proposal
from fleetwatch.services.tally import tally

_HEAD = """\
# Written by `fleetwatch init`; config.example.toml explains every key.
# After a change, `fleetwatch doctor` tests it.
"""
_SSH_HINTS = {
    "user": '# user = "ubuntu"  # default: as ~/.ssh/config says',
    "key": '# key = "~/.ssh/id_ed25519"  # default: the agent and ~/.ssh/config',
}
_MODE = 'mode = "observe"  # changes nothing; "repair" restarts and repairs machines'
_HOOKS = """\
# drain = "sudo -n systemctl stop worker"  # on the machine, before a repair
# ready = "sudo -n systemctl start worker"  # and once it is well again"""


def text_of(fleets: Sequence[tuple[Proposal, Keys]]) -> str:
    """Each comes with its SSH settings. What they all share is said once."""
    logins = [ssh for proposal, ssh in fleets if proposal.uses_ssh]
    shared: Keys = {}
    tables = []
    if logins:
        shared = {k: v for k, v in logins[0].items() if all(ssh.get(k) == v for ssh in logins)}
        hints = [hint for key, hint in _SSH_HINTS.items() if not any(key in ssh for ssh in logins)]
        tables.append(["[ssh]", *assignments(shared), *hints])
    for proposal, ssh in fleets:
        keys = {"name": proposal.name, **proposal.keys}
        order = ("name", "cloud", *proposal.discovery.first_keys, "names", "tags")
        keys = {key: keys[key] for key in order if key in keys} | keys
        about = plain(f"In {proposal.place}, as of now, {tally(proposal.machines)}", 200)
        table = [f"# {about}", "[[fleet]]", *assignments(keys)]
        if proposal.uses_ssh:
            own = {key: value for key, value in ssh.items() if key not in shared}
            table += [*(f"ssh.{line}" for line in assignments(own)), _MODE, _HOOKS]
        tables.append(table)
    return "\n".join([_HEAD, *("\n".join(table) + "\n" for table in tables)])


def refuse_to_overwrite(path: Path) -> None:
    """Early, to spare the questions. `create` is what makes sure."""
    if os.path.lexists(path):
        raise _in_the_way(path)


def create(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8")
    except OSError as error:
        raise _in_the_way(path) if os.path.lexists(path) else _unwritable(path, error) from None
    try:
        with file:
            file.write(text)
        clouds.load_config(path)
    except BaseException as error:
        path.unlink()  # half a config would be in the way of the next try
        if isinstance(error, OSError):
            raise _unwritable(path, error) from None
        raise


def _toml(value: object) -> str:
    if isinstance(value, str):
        return f'"{"".join(map(_escaped, value))}"'
    if isinstance(value, Mapping):
        return f"{{ {', '.join(assignments(value))} }}"
    if isinstance(value, Sequence):
        items = [_toml(item) for item in value]
        line = f"[{', '.join(items)}]"
        return line if len(line) < 70 else "\n  ".join(["[", *(f"{it}," for it in items)]) + "\n]"
    return str(value).lower()


def assignments(keys: Mapping[str, object]) -> list[str]:
    return [
        f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else _toml(key)} = {_toml(value)}"
        for key, value in keys.items()
    ]


def _escaped(char: str) -> str:
    """Beyond what TOML asks for, all that could mislead a terminal or an editor."""
    if char in '"\\':
        return f"\\{char}"
    if char.isprintable():
        return char
    return f"\\u{ord(char):04X}" if ord(char) <= 0xFFFF else f"\\U{ord(char):08X}"


def _in_the_way(path: Path) -> UsageError:
    hint = "move it, or name another file with --output"
    return UsageError(f"{plain(str(path))} exists, and init overwrites nothing; {hint}")


def _unwritable(path: Path, error: OSError) -> UsageError:
    return UsageError(
        f"cannot write {plain(str(path))}: {error.strerror}; name another file with --output"
    )
