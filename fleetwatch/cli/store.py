"""`fleetwatch store`."""

import json
import sys
from pathlib import Path

import typer

from fleetwatch.cli.options import AsJson, ConfigFile
from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services import UsageError
from fleetwatch.util.text import plain

group = typer.Typer(rich_markup_mode=None, no_args_is_help=True)


@group.callback()
def store() -> None:
    """Manage fleetwatch's stored state.

    Example: fleetwatch store copy
    """


@group.command()
def copy(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Copy the SQLite state in state_dir to the PostgreSQL database that `store` names.

    Stop the daemon first. The database must be empty, and gets all of the state or none of it.

    Example: fleetwatch store copy --config /etc/fleetwatch/config.toml
    """
    from fleetwatch.cli import process

    process.run_and_exit(_copy(config, as_json), as_json=as_json)


async def _copy(config_file: Path | None, as_json: bool) -> ExitCode:
    from fleetwatch import app
    from fleetwatch.config.store import without_password
    from fleetwatch.store.database import LeaseHeld
    from fleetwatch.store.opening import TargetInUse, copy_to_postgres

    config = app.read_config(config_file)
    if config.store is None:
        raise UsageError(
            'there is nowhere to copy to; add store = "postgresql://..." to the config'
        )
    where = without_password(config.store)
    try:
        counts = await copy_to_postgres(config)
    except TargetInUse:
        raise UsageError(
            f"{where} already holds a state, so nothing was copied. Name an empty database."
        ) from None
    except LeaseHeld as holder:
        error = plain(f"the state is in use ({holder}), so nothing was copied. Stop that first.")
        say(f"fleetwatch: {error}", sys.stderr)
        if as_json:
            say(json.dumps({"error": error, "exit_code": ExitCode.BUSY}))
        return ExitCode.BUSY
    if as_json:
        say(json.dumps({"from": str(config.state_dir), "to": where, "rows": counts}, indent=2))
    else:
        say("\n".join(f"{rows:>10,}  {table}" for table, rows in counts.items()))
        say(f"Copied {config.state_dir} to {where}, and the counts agree. The original is kept.")
    return ExitCode.OK
