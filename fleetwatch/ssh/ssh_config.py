"""What ~/.ssh/config says of one host. OpenSSH reads the file, so it means what it does to `ssh`.

asyncssh's own reader differs in `Include`, `Match`, tokens and comments, so it is never used.
"""

import getpass
import hashlib
import os
import pwd
import re
import socket
import subprocess
import tempfile
import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fleetwatch.ssh.config_sections import group_of
from fleetwatch.ssh.errors import SshError
from fleetwatch.util.redaction import redact
from fleetwatch.util.text import duration, plain

_FILE = "~/.ssh/config"
_SPECIAL_TO_A_SHELL = re.compile(r"^-|[^\w.@+=:,-]")
_QUOTED = 250  # characters
_KNOWN_HOSTS = {
    "userknownhostsfile": "~/.ssh/known_hosts ~/.ssh/known_hosts2",
    "globalknownhostsfile": "/etc/ssh/ssh_known_hosts",
}
_NOBODY = "fleetwatch-names-no-user"

_answers: dict[Hashable, dict[str, list[str]]] = {}
_asking = threading.Lock()


@dataclass(frozen=True, slots=True)
class SshConfig:
    """The options for one host, by their lower-case keywords."""

    alias: str  # the host as it was given, before `Hostname`
    host: str
    port: int
    user: str
    options: Mapping[str, Sequence[str]]  # only those that differ from ssh's defaults

    def get(self, keyword: str) -> str | None:
        return next(iter(self.options.get(keyword, ())), None)

    def files(self, keyword: str) -> list[str]:
        """The paths of IdentityFile or CertificateFile, whose tokens `ssh -G` leaves as typed."""
        paths = (path for path in self.options.get(keyword, ()) if path != "none")
        return [os.path.expanduser(os.path.expandvars(self._expand(path))) for path in paths]

    @property
    def known_hosts_files(self) -> list[str]:
        lists = (self.get(keyword) or usual for keyword, usual in _KNOWN_HOSTS.items())
        return [_in_our_home(path) for path in " ".join(lists).split() if path != "none"]

    @property
    def agent(self) -> str:
        """The SSH agent's socket, or ""."""
        named = self.get("identityagent") or "SSH_AUTH_SOCK"
        if named == "SSH_AUTH_SOCK" or named.startswith("$"):
            return os.environ.get(named.removeprefix("$"), "")
        return "" if named == "none" else _in_our_home(named)

    @property
    def proxy_command(self) -> str | None:
        """For a shell. Raises SshError."""
        command = self.get("proxycommand")
        # The host name is already known to be shell-safe, but a host file may give any user name.
        if command and "%r" in command and _SPECIAL_TO_A_SHELL.search(self.user):
            message = f"a ProxyCommand's shell would interpret the user name {plain(self.user)}"
            raise SshError("ssh.config", message, "correct it, or take %r out of that command")
        return command and self._expand(command)

    @property
    def proxy_jump(self) -> str | None:
        jump = self.get("proxyjump")
        return jump and self._expand(jump)

    def _expand(self, text: str) -> str:
        """Fill in the tokens of ssh_config(5)."""
        if "%" not in text:
            return text
        local, jump = socket.gethostname(), self.get("proxyjump") or ""
        connection = f"{local}{self.host}{self.port}{self.user}{jump}"
        tokens = {
            "%": "%",
            "C": hashlib.sha1(connection.encode(), usedforsecurity=False).hexdigest(),
            "d": os.path.expanduser("~"),
            "h": self.host,
            "i": str(os.getuid()),
            "j": jump,
            "k": self.get("hostkeyalias") or self.alias,
            "L": local.partition(".")[0],
            "l": local,
            "n": self.alias,
            "p": str(self.port),
            "r": self.user,
            "u": getpass.getuser(),
        }
        if unknown := set(re.findall("%(.)", text)) - tokens.keys():
            message = f"{_FILE} has the unknown token %{min(unknown)}"
            raise SshError("ssh.config", message, "write %% for a percent sign")
        return re.sub("%(.)", lambda token: tokens[token[1]], text)


def _in_our_home(path: str) -> str:
    """ssh takes `~` for the account's home. To us it is $HOME, which may be another folder."""
    if os.path.isabs(path) and not os.path.exists(path):
        with suppress(KeyError, ValueError):  # we have no account, or the path is elsewhere
            return str(Path.home() / Path(path).relative_to(pwd.getpwuid(os.getuid()).pw_dir))
    return os.path.expanduser(path)


def read_ssh_config(host: str, port: int | None, user: str | None, timeout: float) -> SshConfig:
    """A given port or user overrides the file. It blocks, and raises SshError."""
    path = os.path.expanduser(_FILE)
    if not os.access(path, os.R_OK):
        return SshConfig(host, host, port or 22, user or getpass.getuser(), {})
    given = ["-p", str(port)] if port else []
    if user and not _SPECIAL_TO_A_SHELL.search(user):  # `Match exec` may put it in a command
        given += ["-l", user]
    found = _ask_once_per_group(path, host, timeout, *given)
    with _asking:
        defaults = _defaults()
    return SshConfig(
        alias=host,
        host=found["hostname"][0],
        port=int(found["port"][0]),
        user=user or found["user"][0],
        options={key: values for key, values in found.items() if values != defaults.get(key)},
    )


def names_a_user(host: str, timeout: float) -> bool:
    """Whether the file has a `User` for this host, even one that is our own name."""
    path = os.path.expanduser(_FILE)
    if not os.access(path, os.R_OK):
        return False
    if "user" in read_ssh_config(host, None, None, timeout).options:
        return True
    with tempfile.NamedTemporaryFile("w") as wrapper:
        print(f'Include "{path}"\nUser {_NOBODY}', file=wrapper, flush=True)  # the first one wins
        return _ask_ssh(wrapper.name, host, timeout)["user"] != [_NOBODY]


def _ask_once_per_group(path: str, host: str, timeout: float, *flags: str) -> dict[str, list[str]]:
    try:
        group = group_of(host, Path(path).read_text(errors="replace"))
    except OSError:  # ssh will say what is wrong
        group = None
    if group is None:
        return _ask_ssh(path, host, timeout, *flags)
    key = (path, group, flags)
    with _asking:  # or every thread of a first round would ask
        if key not in _answers:
            _answers[key] = _ask_ssh(path, host, timeout, *flags)
    return _answers[key] | {"host": [host], "hostname": [host.lower()]}


@cache
def _defaults() -> Mapping[str, list[str]]:
    return _ask_ssh(os.devnull, "localhost", timeout=60)


def _ask_ssh(path: str, host: str, timeout: float, *flags: str) -> dict[str, list[str]]:
    """`ssh -G` prints its options and connects to nothing."""
    # A file that is shared with another computer may have keywords that only its ssh knows.
    command = ["ssh", "-G", "-T", "-F", path, "-o", "IgnoreUnknown=*", *flags]
    # Errors go to stdout, since a daemon that `Match exec` starts would hold stderr open.
    command += ["-E", "/dev/stdout", "--", host]
    try:
        answer = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            errors="replace",
            timeout=timeout,
            start_new_session=True,  # so that no `Match exec` can prompt on our terminal
            check=False,
        )
    except subprocess.TimeoutExpired:
        message = f"ssh did not finish reading {_FILE} in {duration(timeout)}"
        hint = "check its `Match exec` commands, or raise connect_timeout"
        raise SshError("ssh.config", message, hint) from None
    except OSError as error:
        hint = "install OpenSSH's client" if isinstance(error, FileNotFoundError) else ""
        message = f"ssh cannot be run to read {_FILE}: {error.strerror}"
        raise SshError("ssh.config", message, hint) from None
    if answer.returncode:
        quote = " ".join(redact(answer.stdout).split())[-_QUOTED:]
        raise SshError("ssh.config", f"{_FILE} cannot be used: {quote}", f"try `ssh -G {host}`")
    options: dict[str, list[str]] = {}
    for line in answer.stdout.splitlines():
        keyword, _, value = line.partition(" ")
        options.setdefault(keyword, []).append(value)
    return options
