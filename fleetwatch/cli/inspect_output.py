"""Run `inspect` and print its findings. To start quickly, it uses neither Typer nor asyncio."""

import io
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.health import Finding, worst_verdict
from fleetwatch.services import UsageError
from fleetwatch.services.inspect import judge_file


def inspect_and_exit(file: str, columns: Sequence[str], *, as_json: bool) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # cron's locale may be ASCII
    try:
        findings = judge_file(file, columns)
        _print(findings, as_json)
        code = ExitCode.OK if worst_verdict(findings).is_fit else ExitCode.ATTENTION
    except UsageError as error:
        from fleetwatch.cli.process import report_failure

        code = report_failure(error, as_json=as_json)
    except KeyboardInterrupt:
        code = ExitCode.ATTENTION
    os._exit(code)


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
