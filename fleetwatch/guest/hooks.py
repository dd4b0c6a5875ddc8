"""Run the `drain` or `ready` hook on a guest, and check that its sudo needs no password.

The check is for `doctor`. It asks `sudo -l`, and runs no part of a hook.
"""

import math
import re
import secrets
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import parse_host
from fleetwatch.guest import identity
from fleetwatch.model.hooks import HookResult, hook_result
from fleetwatch.model.machine import Machine
from fleetwatch.ssh.client import SshClient
from fleetwatch.ssh.errors import SshError
from fleetwatch.util.redaction import redact
from fleetwatch.util.text import plain

_KILL_AFTER = 2
_TIMED_OUT = (124, 137)  # the exit statuses of `timeout`, though a hook can also exit with them
_TAIL_BYTES = 32_000  # far more than is logged, since a truncated secret cannot be redacted

# The output goes to a file, not the channel: a worker that the hook leaves running would keep
# the channel open. The file is unlinked at once, so nothing stays behind.
_HOOK_SCRIPT = """\
main() {{
{identity}
[ -z "$another" ] || {{ printf '\n{nonce} another %s\n' "$another"; return; }}
{exports}
exec 3>/dev/null 4</dev/null
file=$(mktemp) && exec 3>>"$file" 4<"$file" && rm -f "$file"
limit=; command -v timeout >/dev/null && limit='timeout -k {kill_after} {seconds}'
$limit sh -c {command} >&3 2>&3 3>&- 4<&-
printf '\\n{nonce} %s\\n' "$?"
tail -c {tail_bytes} <&4
}}
main </dev/null
"""

_SUDO = re.compile(r"(?<![\w.-])sudo(?![\w./-])")
_SEPARATORS = ";&|()\n"
_REDIRECTION = re.compile(r"(?<!\S)\d?(?:&?>>?|<)&?[ \t]*[\w./-]+")
_EXPANDS = re.compile(r"[$`*?~<>\[]")
_SHELL_KEYWORDS = {"if", "then", "elif", "else", "while", "until", "do", "!", "{", "exec", "time"}
_HARMLESS_OPTIONS = {"-n", "--non-interactive", "-H", "-nH", "-Hn", "--"}
_SUDOERS_RULE = re.compile(r"^\s+\(([^)]*)\) (.*)$", re.MULTILINE)

_SUDO_SCRIPT = """\
main() {{
export LC_ALL=C COLUMNS=10000
echo "{nonce} $(id -u)"
sudo -n -l -l {user} -- {command} 2>&1
printf '\\n{nonce} %s\\n' "$?"
sudo -n -l 2>&1
printf '\\n{nonce} 0\\n'
}}
main </dev/null
"""


@dataclass(frozen=True, slots=True)
class SudoCall:
    """One use of sudo in a hook: the command, and the user if one is named."""

    words: tuple[str, ...]
    user: str | None = None

    def __str__(self) -> str:
        return shlex.join(self.words)


async def run_on_guest(
    client: SshClient,
    machine: Machine,
    fleet: Fleet,
    command: str,
    variables: Mapping[str, str],
    timeout: float,
) -> HookResult:
    nonce, seconds = secrets.token_hex(8), math.ceil(timeout)
    script = _HOOK_SCRIPT.format(
        exports="\n".join(f"export {name}={shlex.quote(text)}" for name, text in variables.items()),
        command=shlex.quote(command),
        seconds=seconds,
        kill_after=_KILL_AFTER,
        tail_bytes=_TAIL_BYTES,
        nonce=nonce,
        identity=identity.lookup_script(machine),
    )
    settings = fleet.ssh.model_copy(update={"probe_timeout": seconds + 2 * _KILL_AFTER})
    began = time.monotonic()
    try:
        endpoint = parse_host(fleet.ssh.address_of(machine) or "")
        output = await client.run(machine.id, endpoint, settings, script)
    except ValueError:
        return HookResult(None, "could not be run: the machine has no address")
    except SshError as error:
        return HookResult(None, f"could not be run: {error}")
    if another := re.search(rf"^{nonce} another (.*)", output.text, re.MULTILINE):
        return HookResult(None, f"could not be run: {identity.wrong_machine_message(another[1])}")
    ended = re.search(rf"^{nonce} (\d+)\n", output.text, re.MULTILINE)
    if ended is None and not output.timed_out:
        return HookResult(None, "lost its connection before it ended")
    status = int(ended[1]) if ended else None
    if status in _TIMED_OUT and time.monotonic() >= began + seconds:
        status = None
    return hook_result(status, redact(output.text[ended.end() :]) if ended else "", timeout)


def sudo_calls_in(hook: str) -> tuple[list[SudoCall], bool]:
    """The sudo calls in a hook, and whether it has others that only running it would reveal."""
    lexer = shlex.shlex(_REDIRECTION.sub("", hook), posix=True, punctuation_chars=_SEPARATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    try:
        parts = groupby(lexer, lambda word: bool(word) and not word.strip(_SEPARATORS))
        commands = [list(words) for is_separator, words in parts if not is_separator]
    except ValueError:
        commands = []
    calls = [call for words in commands if (call := _sudo_call(words))]
    return list(dict.fromkeys(calls)), len(_SUDO.findall(hook)) > len(calls)


async def sudo_needs_no_password(
    client: SshClient, machine: Machine, fleet: Fleet, call: SudoCall
) -> tuple[bool | None, str]:
    """Whether sudo allows the call without a password (None if unclear), and if not, the reason."""
    nonce = secrets.token_hex(8)
    user = f"-u {shlex.quote(call.user)}" if call.user else ""
    script = _SUDO_SCRIPT.format(nonce=nonce, user=user, command=call)
    try:
        endpoint = parse_host(fleet.ssh.address_of(machine) or "")
        output = await client.run(machine.id, endpoint, fleet.ssh, script)
    except (SshError, ValueError) as error:
        return None, str(error)
    parts = re.split(rf"^{nonce} (\d+)$", output.text, flags=re.MULTILINE)
    if len(parts) != 7:
        return None, "sudo did not answer"
    _, uid, answer, status, rules, *_ = parts
    if status != "0":
        return False, plain(answer, 120) or "sudo does not allow it"
    return (True, "") if uid == "0" else judge_sudo_rules(answer, rules, call.user or "root")


def judge_sudo_rules(answer: str, listing: str, user: str) -> tuple[bool | None, str]:
    """Check sudo's listed rules, since `sudo -l COMMAND` succeeds even if it needs a password."""
    for_all = re.search(r"Defaults entries.*\n.*(?<![\w!])!authenticate", listing)
    if "Sudoers entry" in answer:  # sudo 1.9.15 and later print the rule that matched
        if "!authenticate" in answer or (for_all and "authenticate" not in answer):
            return True, ""
        return False, "sudo would ask for a password"
    unwrapped = re.sub(r"\n {8}", " ", listing)
    for runs_as, rule in reversed(_SUDOERS_RULE.findall(unwrapped)):  # the last that matches wins
        tags = re.findall(r"\b(?:NO)?PASSWD(?=:)", rule)
        if "PASSWD" in tags or not (for_all or re.match(r"(?:[A-Z_]+: )*NOPASSWD:", rule)):
            return None, "sudo allows it, but some of this user's rules ask for a password"
        commands = re.sub(r"[A-Z_]+: ", "", rule).split(", ")
        users = runs_as.partition(":")[0].strip().split(", ")
        if {"ALL", user} & set(users) and {"ALL", answer.strip()} & set(commands):
            break
    return (True, "") if _SUDOERS_RULE.search(unwrapped) else (None, "sudo lists no rules")


def _sudo_call(words: Sequence[str]) -> SudoCall | None:
    """None unless this is a sudo whose command and user can be read without a shell."""
    rest, user = list(words), None
    while rest and rest[0] in _SHELL_KEYWORDS:
        del rest[0]
    if not rest or rest.pop(0).rpartition("/")[2] != "sudo":
        return None
    while rest and rest[0].startswith("-"):
        option = rest.pop(0)
        if option in ("-u", "-nu", "--user") and rest:
            user = rest.pop(0)
        elif option not in _HARMLESS_OPTIONS:
            return None
    if not rest or "=" in rest[0] or any(map(_EXPANDS.search, [*rest, user or ""])):
        return None
    return SudoCall(tuple(rest), user)
