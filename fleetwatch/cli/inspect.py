"""`fleetwatch inspect`: judge a saved file."""

import json
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.health import Finding, worst
from fleetwatch.model.text import plain


def inspect(
    file: Annotated[str, typer.Argument(metavar="FILE", help="- is standard input.")],
    columns: Annotated[
        str,
        typer.Option(
            metavar="A,B",
            help="The fields of a CSV with no header, as given to --query-gpu.",
            show_default=False,
        ),
    ] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Judge a saved nvidia-smi output, kernel log or job log.

    Exits 0 if it is healthy or only warns, 1 if not, and 2 if it cannot be read as text.

    Example: nvidia-smi -q -x | fleetwatch inspect -
    """
    from fleetwatch.cli.process import finish

    finish(_inspect(file, columns.split(",") if columns else (), as_json), as_json=as_json)


async def _inspect(path: str, columns: Sequence[str], as_json: bool) -> ExitCode:
    from fleetwatch.cli.process import say

    findings = _judge(path, columns)
    verdict = worst(findings)
    if as_json:
        say(json.dumps({"verdict": verdict, "findings": [each.as_json() for each in findings]}))
    else:
        lines = [f"  {each.verdict:<8} {each.code}: {each.sentence}" for each in findings]
        say("\n".join([verdict, *lines]) if lines else f"{verdict}: nothing wrong was found")
    return ExitCode.OK if verdict.is_fit else ExitCode.ATTENTION


def _judge(path: str, columns: Sequence[str]) -> list[Finding]:
    from fleetwatch.cli.process import UsageError
    from fleetwatch.guest import saved
    from fleetwatch.guest.lines.stream import NotText
    from fleetwatch.policy.diagnose import diagnose_alone

    name = "standard input" if path == "-" else plain(path)
    if path == "-" and sys.stdin is None:
        raise UsageError("standard input is closed")
    try:
        with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
            report = saved.read(file, columns)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    except NotText as error:
        raise UsageError(f"{name} {error}") from None
    # Under `nvidia-smi --loop`, each reading repeats the findings of the last.
    return list({(each.code, each.message): each for each in diagnose_alone(report)}.values())
