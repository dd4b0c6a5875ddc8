"""The notification channels. Only on request is anything sent."""

from collections.abc import Iterator

from fleetwatch.config.settings import Config
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.text import some
from fleetwatch.notify import channels, relay
from fleetwatch.policy import mail
from fleetwatch.services.doctor.checks import Check, Status, cause_and_hint

_GRAVEST = "attention.owed"
_ADD_ONE = "add a [[notify]] table to the config"
_MEND_IT = "check its [[notify]] table, and that this host can reach it"


async def notifications(config: Config, *, send: bool) -> list[Check]:
    if not config.notify:
        status = Status.FAIL if send else Status.NOTE
        return [Check("notify", status, "nobody is told when a machine needs a person", _ADD_ONE)]
    if send:
        problems = await channels.send_test(config)
        sound = Status.OK, "{} took a test notification"
    else:
        problems = [(channel.name, channel.flaw()) for channel in channels.configured(config)]
        sound = Status.UNCHECKED, "{}; --notify sends it a test"
    checks = [
        _failure(name, problem) if problem else Check("notify", sound[0], sound[1].format(name))
        for name, problem in problems
    ]
    return [*checks, *_unheard(config)]


def _unheard(config: Config) -> Iterator[Check]:
    """Setting `events` replaces the default, which is easily taken for adding to it."""
    alarms = [
        channel for channel in channels.configured(config) if mail.wants(channel.settings, _GRAVEST)
    ]
    fleets = [fleet.name for fleet in config.fleet]
    if names := [name for name in fleets if not any(channel.covers(name) for channel in alarms)]:
        said = f"no channel is told if a machine of {some(names)} is left owed a start"
        hint = 'give a channel "attention.*" among its events, and those fleets'
        yield Check("notify", Status.WARN, said, hint)


def _failure(name: str, problem: str) -> Check:
    cause, hint = cause_and_hint(problem, _MEND_IT)
    if relay.MISSING in problem:
        return Check("extras", Status.FAIL, f"{name}: {cause}", hint, ExitCode.USAGE)
    return Check("notify", Status.FAIL, f"{name}: {cause}", hint)
