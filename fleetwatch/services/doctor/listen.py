"""The token, which only `run` reads, so that no other command would find fault with it."""

from collections.abc import Iterator

from fleetwatch.config.settings import Config
from fleetwatch.config.source import ConfigError
from fleetwatch.config.web import token_for
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services.doctor.checks import Check, Status


def listen(config: Config) -> Iterator[Check]:
    if not config.listen:
        return
    try:
        token = token_for(config.listen, config.token_file)
    except ConfigError as error:
        hint = "`run` will not start until it has a sound token"
        yield Check("listen", Status.FAIL, str(error), hint, ExitCode.USAGE)
    else:
        whom = "whoever has the token" if token else "every user of this host"
        yield Check("listen", Status.NOTE, f"`run` serves {config.listen} to {whom}")
