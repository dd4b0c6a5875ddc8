"""`why`: a few sentences, and then the evidence."""

import json
import shutil
import sys
import textwrap
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from fleetwatch import clouds
from fleetwatch.cli import reading
from fleetwatch.cli.process import UsageError, duration_option, say
from fleetwatch.clouds.protocol import Cloud
from fleetwatch.config.settings import Fleet
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.text import plain
from fleetwatch.reports.times import dated
from fleetwatch.reports.why import why
from fleetwatch.reports.why.answer import Answer
from fleetwatch.reports.why.evidence import Sources
from fleetwatch.reports.why.subjects import BadName
from fleetwatch.store.errors import StoreError

_WIDEST = 100


async def explain(
    name: str, at: str | None, timeout: str, offline: bool, config_file: Path | None, as_json: bool
) -> ExitCode:
    now, patience = time.time(), duration_option("--timeout", timeout)
    period = reading.time_option("--at", at, now)
    if period and period.start > now:
        raise UsageError(f"--at {plain(at or '')} is {dated(period.start)}, which is yet to come")
    config = reading.read_config(config_file)
    with closing(await reading.store_or_blank(config)) as store:
        connect = None if offline else _connect
        sources = Sources(config.fleet, store, now, config.keep_history, connect, patience)
        try:
            answer = await why(name.strip().encode(errors="replace").decode(), period, sources)
        except BadName as error:
            problems = [
                plain(f"fleet {fleet} could not be asked about it: {heard.problem}")
                for fleet, heard in sources.cloud_histories.items()
                if heard.problem
            ]
            kind = StoreError if problems else UsageError  # what cannot be reached exits 3
            raise kind("\n".join([str(error), *problems])) from None
    said = json.dumps(answer.as_json()) if as_json else "\n".join(_lines(answer))
    reading.write(f"{said}\n")
    return ExitCode.UNREACHABLE if answer.problems else ExitCode.OK


def _connect(fleet: Fleet) -> Cloud:
    if sys.stderr.isatty():
        say(f"Asking the cloud about fleet {fleet.name}...", sys.stderr)
    return clouds.connect(fleet)


def _lines(answer: Answer) -> Iterator[str]:
    yield from map(_fitted, answer.sentences)
    if answer.timeline:
        yield ""
    for step in answer.timeline:
        stamp = f"{dated(step.at)}  "
        yield _fitted(f"{stamp}{step.text} [{plain(step.source)}]", indent=len(stamp))


def _fitted(text: str, indent: int = 0) -> str:
    if not sys.stdout.isatty():
        return text
    width = max(min(shutil.get_terminal_size().columns, _WIDEST), indent + 20)
    return textwrap.fill(
        text, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
