"""Why there is no connection. Only `ssh.unreachable` counts against the machine."""

import errno
import os
import re
import socket

import asyncssh

from fleetwatch.model.text import plain, span

FAILURES = (OSError, asyncssh.Error, asyncssh.ChannelOpenError, ValueError)
# How a bastion or a proxy words a host's failure to answer.
NO_ANSWER = re.compile("connection refused|no route to host|timed out|host is unreachable")
# Any other error comes from the controller: its limits, its routes or its firewall.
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

    def __init__(self, code: str, message: str, *, answered: bool = False) -> None:
        super().__init__(plain(message))
        self.code = code
        self.answered = answered


class ProxyHungUp(asyncssh.ConnectionLost):
    """It is worth another try, since a busy sshd looks the same from behind a proxy."""


def explain(
    error: Exception, where: str, limit: float, *, refusal: str = "", new_key: str = ""
) -> SshError:
    """`refusal` words a refused login, and `new_key` is the fingerprint of the key on offer."""
    match error:
        case asyncssh.HostKeyNotVerifiable() if new_key:
            return SshError(
                "ssh.host_key_changed",
                f"its host key has changed to {new_key}; "
                "if you expected that, run `fleetwatch repin` on it",
                answered=True,
            )
        case asyncssh.HostKeyNotVerifiable():
            return SshError("ssh.config", f"the host key of {where} is not in ~/.ssh/known_hosts")
        case asyncssh.PermissionDenied():
            return SshError("ssh.login_refused", f"{where} {refusal}", answered=True)
        case asyncssh.DisconnectError() if "authentication failures" in error.reason:
            cure = "name the key, as the agent offers too many"
            return SshError("ssh.login_refused", f"{where} ended the login; {cure}", answered=True)
        case asyncssh.KeyExchangeFailed():
            message = f"{where} shares no algorithm with us: {error.reason}"
            return SshError("ssh.config", message, answered=True)
        case ProxyHungUp():
            return SshError("ssh.config", error.reason)
        case TimeoutError():
            cause = f"no answer in {span(limit)}"
        case socket.gaierror() | UnicodeError():
            cause = "the name is not known; check it, and the controller's DNS"
            return SshError("ssh.config", f"the controller cannot dial {where}: {cause}")
        case ValueError() | OSError(filename=str()):
            return SshError("ssh.config", f"a key or ~/.ssh/config cannot be used: {error}")
        case OSError(errno=int(number)):
            cause = os.strerror(number).lower()
            if number not in _OF_THE_MACHINE:
                return SshError("ssh.config", f"the controller cannot dial {where}: {cause}")
        case _:
            cause = str(error)
    return SshError("ssh.unreachable", f"SSH to {where} failed: {cause}")
