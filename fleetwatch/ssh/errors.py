"""Why there is no connection. Only `ssh.unreachable` counts against the machine."""

import errno
import os
import re
import socket

import asyncssh

from fleetwatch.util.text import duration, plain

CONNECT_ERRORS = (OSError, asyncssh.Error, asyncssh.ChannelOpenError, ValueError)
# What a bastion or a proxy says when a host does not answer.
NO_ANSWER = re.compile("connection refused|no route to host|timed out|host is unreachable")
# The errors that count against the machine. Any other comes from the controller: its limits, its
# routes or its firewall.
_OF_THE_MACHINE = (
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.ECONNABORTED,
    errno.EPIPE,
    errno.ETIMEDOUT,
    errno.EHOSTUNREACH,
    errno.EHOSTDOWN,
)


class SshError(Exception):
    """No command could be run. `code` is a finding code."""

    def __init__(self, code: str, cause: str, hint: str = "", *, answered: bool = False) -> None:
        super().__init__(plain(f"{cause}; {hint}" if hint else cause))
        self.code = code
        self.cause = plain(cause)
        self.hint = plain(hint)  # what a person can do about it
        self.answered = answered


class ProxyHungUp(asyncssh.ConnectionLost):
    """The proxy closed the connection. A busy sshd looks the same, so a retry is worthwhile."""


def as_ssh_error(
    error: Exception,
    where: str,
    timeout: float,
    *,
    user: str = "",
    login_hint: str = "",
    new_key: str = "",
) -> SshError:
    """Turn a connection error into an SshError.

    `user` and `login_hint` go in the message for a refused login. `new_key` is the fingerprint of
    the host key that was offered.
    """
    match error:
        case asyncssh.HostKeyNotVerifiable() if new_key:
            return SshError(
                "ssh.host_key_changed",
                f"its host key has changed to {new_key}",
                "if you expected that, run `fleetwatch repin` on it",
                answered=True,
            )
        case asyncssh.HostKeyNotVerifiable():
            return SshError("ssh.config", f"the host key of {where} is not in ~/.ssh/known_hosts")
        case asyncssh.PermissionDenied():
            cause = f"{where} refused the login" + (f" of {user}" if user else "")
            return SshError("ssh.login_refused", cause, login_hint, answered=True)
        case asyncssh.DisconnectError() if "authentication failures" in error.reason:
            hint = "name the key, as the agent offers too many"
            return SshError("ssh.login_refused", f"{where} ended the login", hint, answered=True)
        case asyncssh.KeyExchangeFailed():
            message = f"{where} and fleetwatch share no algorithm: {error.reason}"
            return SshError("ssh.config", message, answered=True)
        case ProxyHungUp():
            return SshError("ssh.config", error.reason)
        case TimeoutError():
            cause = f"no answer in {duration(timeout)}"
        case socket.gaierror() | UnicodeError():
            cause = f"the controller cannot dial {where}: the name is not known"
            return SshError("ssh.config", cause, "check it, and the controller's DNS")
        case ValueError() | OSError(filename=str()):
            return SshError("ssh.config", f"a key or ~/.ssh/config cannot be used: {error}")
        case OSError(errno=int(number)):
            cause = os.strerror(number).lower()
            if number not in _OF_THE_MACHINE:
                return SshError("ssh.config", f"the controller cannot dial {where}: {cause}")
        case _:
            cause = str(error)
    return SshError("ssh.unreachable", f"SSH to {where} failed: {cause}")
