"""`fleetwatch repin`: forget one machine's host key. It works beside a running daemon."""

import time
from contextlib import closing
from pathlib import Path

from fleetwatch import app
from fleetwatch.cli.process import UsageError, say
from fleetwatch.model.event import Change
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.text import plain
from fleetwatch.notify.logfile import LogFile
from fleetwatch.store.sqlite import Database
from fleetwatch.store.store import Store


async def unpin(name: str, config_file: Path | None) -> ExitCode:
    config = app.read_config(config_file)
    with closing(Store(Database.open(config.state_dir, create=False))) as store:
        matches = [
            record
            for fleet in config.fleet
            for record in (await store.load(fleet.name))[1]
            if name in (record.machine.name, record.machine.id)
        ]
        if not matches:
            raise UsageError(f"no machine is named {plain(name)}; `fleetwatch sweep` lists them")
        if len(matches) > 1:
            ids = ", ".join(record.machine.id for record in matches)
            raise UsageError(plain(f"several machines are named {name}; give one of {ids}"))
        (record,) = matches
        (event,) = Change(record).log("machine.repinned", "`fleetwatch repin` was run").events
        await store.unpin_host_key(record, event, time.time())
        await LogFile(config.event_log, store).catch_up()
    say(plain(f"The next host key that {record.machine.name} offers will be pinned."))
    return ExitCode.OK
