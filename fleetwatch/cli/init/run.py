"""Look, propose, ask, write, and say what comes next."""

import ipaddress
import os
import shlex
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fleetwatch.cli.init import wishes, writing
from fleetwatch.cli.init.asking import Asker, picked
from fleetwatch.cli.init.looking import look
from fleetwatch.cli.init.proposals import Proposal, propose
from fleetwatch.cli.init.wishes import Keys
from fleetwatch.cli.process import Unreachable, UsageError, say
from fleetwatch.cli.stock import named, tally
from fleetwatch.config import source
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.machine import Power
from fleetwatch.model.text import count, plain
from fleetwatch.reports.terminal.layout import wrapped

_SELECTORS = ("resource_group", "names", "tags", "hosts", "all")
_NEXT = {
    "doctor": "test the rights and SSH",
    "sweep": "look at every machine once",
    "run": "keep watching",
}


async def init(typed: wishes.Typed, pick: Sequence[str], output: str, *, may_ask: bool) -> ExitCode:
    path = None if output == "-" else Path(os.path.expanduser(output))
    if path:
        writing.refuse_to_overwrite(path)
    ask = Asker(may_ask)
    ssh = wishes.ssh_keys(typed.ssh)
    proposals, is_whole = await _proposals(wishes.accounts(typed), ask)
    chosen = picked(pick, proposals)
    if not pick and len(proposals) > 1:
        default = " ".join(str(proposals.index(each) + 1) for each in chosen)
        chosen = ask("Watch which?", default, lambda words: picked([words], proposals))
    if any(each.keys["cloud"] != "azure-batch" for each in chosen):
        ssh |= _asked_ssh(ask, ssh, chosen)
    text = writing.text_of([(each, _guessed_ssh(each, ssh) | ssh) for each in chosen])
    if path:
        writing.create(path, text)
        say(_next_steps(path, chosen, len(proposals) - len(chosen)))
    else:
        say(text.rstrip("\n"))
    return ExitCode.OK if is_whole else ExitCode.ATTENTION


async def _proposals(accounts: Sequence[Keys], ask: Asker) -> tuple[list[Proposal], bool]:
    """And whether everything could be read."""
    _tell(f"Looking at {' and '.join(each['cloud'] for each in accounts)}...")
    places = await look(accounts, lambda: ask("AWS region", "none", lambda text: text or None))
    proposals, strays = propose(places)
    problems = [plain(f"{each.title}: {each.problem}", 700) for each in places if each.problem]
    if not proposals and problems:
        raise Unreachable("\n".join(problems))
    for problem in problems:
        _tell(f"Left out {problem}")
    if strays:
        _tell(f"Left out {named(strays)}, which no selector tells from others; tag them.")
    if not proposals:
        where = plain(", ".join(each.title for each in places), 200)
        cure = "look elsewhere with --subscription, --resource-group, --region or --profile"
        raise UsageError(f"found no machine to watch in {where}; {cure}")
    _tell("")
    for number, each in enumerate(proposals, start=1):
        selector = (f"{k} = {writing.toml(each.keys[k])}" for k in _SELECTORS if k in each.keys)
        _tell(f"{each.name} ({tally(each.machines)})", f"{number:3}  ")
        _tell(plain(f"in {each.place}, by {', '.join(selector)}", 200), " " * 5)
    _tell("")
    return proposals, not problems


def _asked_ssh(ask: Asker, given: Keys, chosen: Sequence[Proposal]) -> Keys:
    users = ", ".join(dict.fromkeys(each.user or "as ~/.ssh/config says" for each in chosen))

    def answer(key: str, default: str) -> Keys:
        return ask(f"SSH {key}", default, lambda text: wishes.ssh_keys({key: text or None}))

    defaults = {"user": users, "key": "the agent and ~/.ssh/config"}
    answers = (answer(key, default) for key, default in defaults.items() if key not in given)
    return {key: value for each in answers for key, value in each.items()}


def _guessed_ssh(proposal: Proposal, given: Keys) -> Keys:
    guesses: Keys = {"user": proposal.user} if proposal.user else {}
    running = [each for each in proposal.machines if each.power is Power.RUNNING]
    all_public = running and all(each.public_address for each in running)
    may_choose = proposal.keys["cloud"] in ("azure", "ec2") and "bastion" not in given
    if may_choose and all_public and not _is_near(running[0].private_address or ""):
        guesses["address"] = "public"
    return guesses


def _is_near(address: str) -> bool:
    """Whether our route there starts in its own /16. Connecting a UDP socket sends nothing."""
    with suppress(OSError, ValueError), socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((str(ipaddress.IPv4Address(address)), 22))
        ours = ipaddress.IPv4Address(route.getsockname()[0])
        return ours.is_loopback or ours in ipaddress.IPv4Network((address, 16), strict=False)
    return False


def _next_steps(path: Path, chosen: Sequence[Proposal], passed_over: int) -> str:
    option = f" --config {shlex.quote(str(path))}"
    with suppress(source.ConfigError, OSError):
        option = "" if source.find(None).samefile(path) else option
    said = f"Wrote {path}, which watches {', '.join(each.name for each in chosen)}."
    if passed_over:
        said += f" It leaves out {count(passed_over, 'proposal')}; --pick chooses."
    commands = (
        f"  fleetwatch {name + option:{len(option) + 6}}  # {it}" for name, it in _NEXT.items()
    )
    return "\n".join(
        [
            wrapped(said),
            wrapped('No machine is changed until you set mode = "repair" in it. Next:'),
            "",
            *commands,
        ]
    )


def _tell(text: str, first: str = "") -> None:
    say(wrapped(text, first), sys.stderr)
