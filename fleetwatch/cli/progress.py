"""What a long command prints while it runs. Kept out of `output`, which `--help` has to load."""

import json
import os
import sys
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from fleetwatch.cli import process
from fleetwatch.cli.output import output, say
from fleetwatch.model.events import Entry
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.notify.messages import sentence, with_time

if TYPE_CHECKING:
    from fleetwatch.services.job import JobStartOrStop
    from fleetwatch.services.repair import MachineOrder

_WIPE = "\r\x1b[K"


def print_event(entry: Entry, *, as_json: bool = False) -> None:
    """With --json, print to standard error: standard output is reserved for the JSON."""
    say(with_time(sentence(entry), entry["ts"]), sys.stderr if as_json else sys.stdout)


class StderrProgress:
    """Progress on standard error. On a terminal, the status line is redrawn in place."""

    def __init__(self) -> None:
        self._is_live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._state = ""

    def tell(self, news: str) -> None:
        self.clear()
        say(with_time(news), sys.stderr)

    def show(self, state: str, waited: float, *, in_pipes: bool = True) -> None:
        if self._is_live:
            minutes, seconds = divmod(int(waited), 60)
            with suppress(OSError):
                width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                self._draw(f"{minutes}:{seconds:02}  {state}"[: width - 1])
        elif in_pipes and state != self._state:
            self.tell(state)
        self._state = state

    def clear(self) -> None:
        if self._is_live:
            self._draw("")

    def _draw(self, line: str) -> None:
        output.write(_WIPE + line, sys.stderr)


async def follow_order(
    order: "MachineOrder | JobStartOrStop", timeout: float, *, as_json: bool
) -> ExitCode:
    """Give an order, print its events as they come, and then print its result."""
    listen_for_stop = partial(process.stop_event, ExitCode.ATTENTION)
    with process.acting():
        result = await order.run(timeout, listen_for_stop, partial(print_event, as_json=as_json))
    say(json.dumps(result.as_json(), indent=2) if as_json else str(result))
    return result.exit_code
