"""`fleetwatch service`."""

from pathlib import Path
from typing import Annotated

import typer

from fleetwatch.cli.options import ConfigFile
from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services import UsageError

group = typer.Typer(rich_markup_mode=None, no_args_is_help=True)


@group.callback()
def service() -> None:
    """Run fleetwatch under systemd.

    Example: fleetwatch service install --print
    """


@group.command()
def install(
    config: ConfigFile = None,
    for_user: Annotated[
        bool, typer.Option("--user", help="Run as you, with your own login and ~/.ssh.")
    ] = False,
    on_timer: Annotated[
        bool, typer.Option("--timer", help="Sweep every few minutes, in place of a daemon.")
    ] = False,
    only_print: Annotated[
        bool, typer.Option("--print", help="Say what would be done, and change nothing.")
    ] = False,
) -> None:
    """Set up and start a service from the config in use, and move the state to it.

    It overwrites nothing, and ends with `doctor` as the service sees things. Exits as `doctor`
    does, or 2 if it refuses, or 4 if another fleetwatch is using the state.

    Example: sudo -E fleetwatch service install
    """
    from fleetwatch.cli.process import run_and_exit

    run_and_exit(_install(config, for_user=for_user, on_timer=on_timer, only_print=only_print))


async def _install(
    config_file: Path | None, *, for_user: bool, on_timer: bool, only_print: bool
) -> ExitCode:
    from fleetwatch import app
    from fleetwatch.cli.process import say_error
    from fleetwatch.config import source
    from fleetwatch.services.service import install as installer
    from fleetwatch.services.service.plan import make_plan
    from fleetwatch.services.service.units import Service
    from fleetwatch.store.database import LeaseHeld

    wanted, config = Service(for_user=for_user, on_timer=on_timer), app.read_config(config_file)
    if not only_print:
        installer.check_host(wanted)
    try:
        plan = make_plan(wanted, source.find(config_file), config)
        if only_print:
            say("\n".join(installer.describe(plan)))
            return ExitCode.OK
        return installer.install(plan, say)
    except LeaseHeld as holder:
        say_error(
            f"the state in {config.state_dir} is in use by {holder}, so it was not moved. Stop "
            "fleetwatch, let its commands finish, and run this again."
        )
        return ExitCode.BUSY
    except OSError as error:
        raise UsageError(
            f"{error.filename or 'a file'}: {error.strerror}. Correct that, and run this again; "
            "it carries on from where it stopped."
        ) from None
