"""`fleetwatch inspect`."""

import json
from collections.abc import Sequence
from typing import Annotated

import typer

from fleetwatch.cli.options import AsJson
from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.health import Finding, worst_verdict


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
    as_json: AsJson = False,
) -> None:
    """Judge a saved nvidia-smi output, kernel log or job log.

    Exits 0 if it is healthy or only warns, 1 if not, and 2 if it cannot be read as text.

    Example: nvidia-smi -q -x | fleetwatch inspect -
    """
    from fleetwatch.cli import process
    from fleetwatch.services.inspect import judge_file

    async def work() -> ExitCode:
        findings = judge_file(file, columns.split(",") if columns else ())
        _print(findings, as_json)
        return ExitCode.OK if worst_verdict(findings).is_fit else ExitCode.ATTENTION

    process.run_and_exit(work(), as_json=as_json)


def _print(findings: Sequence[Finding], as_json: bool) -> None:
    verdict = worst_verdict(findings)
    if as_json:
        say(
            json.dumps(
                {"verdict": verdict, "findings": [finding.as_json() for finding in findings]}
            )
        )
    else:
        lines = [
            f"  {finding.verdict:<8} {finding.code}: {finding.sentence}" for finding in findings
        ]
        say("\n".join([verdict, *lines]) if lines else f"{verdict}: nothing wrong was found")
