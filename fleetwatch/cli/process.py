"""What every command does as a process: start, report a failure, take signals, and end."""

import asyncio
import io
import json
import logging
import os
import resource
import signal
import sys
import syslog
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import NoReturn, TextIO

from fleetwatch.cli.output import output, say
from fleetwatch.config.source import ConfigError
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.notify.messages import with_time
from fleetwatch.services import Unreachable, UsageError
from fleetwatch.store.database import StoreError
from fleetwatch.util import systemd
from fleetwatch.util.users import use_own_home

_STOP_TIMEOUT = 4.5
_OUTPUT_TIMEOUT = 0.5  # seconds to wait for queued output after a stop signal

_stop_signals: list[int] = []


def run_and_exit(command: Coroutine[None, None, ExitCode], *, as_json: bool = False) -> NoReturn:
    """Run a command and exit with its code. An expected error is printed with no traceback."""
    _prepare()
    try:
        code = asyncio.new_event_loop().run_until_complete(command)
    except (ConfigError, UsageError, StoreError, Unreachable) as error:
        code = report_failure(error, as_json=as_json)
    except KeyboardInterrupt:
        code = ExitCode.ATTENTION
    finally:
        _await_output()
    # Everything is stored and printed. A normal exit would wait for threads stuck in a cloud call.
    os._exit(code)


def report_failure(error: Exception, *, as_json: bool) -> ExitCode:
    code = ExitCode.USAGE if isinstance(error, ConfigError | UsageError) else ExitCode.UNREACHABLE
    say_error(str(error))
    if as_json:
        say(json.dumps({"machines": [], "error": str(error), "exit_code": code}))
    return code


def say_news(text: str, stream: TextIO | None = None) -> None:
    """Print a line with a timestamp, except in the journal, which adds its own."""
    if systemd.is_journal(stream or sys.stdout):
        say(systemd.with_priority(syslog.LOG_INFO, text), stream)
    else:
        say(with_time(text), stream)


def say_error(text: str) -> None:
    if systemd.is_journal(sys.stderr):
        say(systemd.with_priority(syslog.LOG_ERR, text), sys.stderr)
    else:
        say("\n".join(f"fleetwatch: {line}" for line in text.splitlines()), sys.stderr)


@contextmanager
def acting() -> Iterator[None]:
    """Survive a stalled or closed terminal, so that no machine is left between stop and start."""
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        signal.signal(signal.SIGHUP, lambda *_: None)  # not SIG_IGN, which children would inherit
    # Import it now: the first error to be logged may be that no more files can be opened.
    import_module("fleetwatch.cli.diagnostics")
    with output.unblocked():
        yield


def on_stop_signal(
    stop: Callable[[], object], code_if_stuck: ExitCode, within: float = _STOP_TIMEOUT
) -> None:
    """Call `stop` on SIGTERM or SIGINT, and force an exit `within` seconds later."""

    def start_deadline(number: int, _: object) -> None:
        _stop_signals.append(number)
        # The store is safe against a crash at any point, so a forced exit loses nothing.
        deadline = threading.Timer(within, os._exit, [code_if_stuck])
        deadline.daemon = True
        deadline.start()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
        # This handler runs even if the loop is stuck. The loop still gets the signal, through
        # its wake-up socket.
        signal.signal(number, start_deadline)


def on_hangup(stop: Callable[[], object]) -> None:
    """Stop when the terminal closes, unless the process runs under nohup."""
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, stop)


def stop_event(code_if_stuck: ExitCode, within: float = _STOP_TIMEOUT) -> asyncio.Event:
    """An event that SIGINT or SIGTERM sets."""
    stop = asyncio.Event()
    on_stop_signal(stop.set, code_if_stuck, within)
    return stop


def _await_output() -> None:
    give_up_at = time.monotonic() + _OUTPUT_TIMEOUT
    while not output.wait_until_written(0.05):
        if _stop_signals and time.monotonic() > give_up_at:
            return


def log_only_errors() -> None:
    logging.getLogger("fleetwatch").setLevel(logging.ERROR)


class _LogHandler(logging.Handler):
    """Prints our log records. Libraries' errors go only to the journal, to keep terminals quiet."""

    def emit(self, record: logging.LogRecord) -> None:
        for_journal = systemd.is_journal(sys.stderr)
        if record.name == "fleetwatch" or (for_journal and record.levelno >= logging.ERROR):
            from fleetwatch.cli import diagnostics  # structlog would slow the start of any command

            say(diagnostics.formatter(for_journal=for_journal).format(record), sys.stderr)


def _prepare() -> None:
    use_own_home()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # cron's locale may be ASCII
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    logging.captureWarnings(True)
    logging.getLogger().addHandler(_LogHandler())
