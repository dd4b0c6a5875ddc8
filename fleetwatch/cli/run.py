"""`fleetwatch run`."""

import signal
import sys

from fleetwatch.cli.options import ConfigFile
from fleetwatch.model.exit_code import ExitCode


def run(config: ConfigFile = None) -> None:
    """Keep watching: the daemon.

    SIGTERM ends it, and SIGHUP reloads the config.

    Example: fleetwatch run --config /etc/fleetwatch/config.toml
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is a config to reload
    # While a thread parses a listing, the event loop waits this long after each socket call.
    sys.setswitchinterval(0.001)

    import asyncio

    from fleetwatch.cli import process
    from fleetwatch.config import source
    from fleetwatch.services.run import Daemon

    async def work() -> ExitCode:
        with process.acting():
            daemon = Daemon(source.find(config), process.say_news)
            process.on_stop_signal(daemon.stop, ExitCode.OK)
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, daemon.ask_to_reload)
            await daemon.serve()
        return ExitCode.OK

    process.run_and_exit(work())
