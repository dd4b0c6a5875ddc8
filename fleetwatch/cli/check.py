"""`fleetwatch check`."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from fleetwatch.cli.options import AsJson
from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.health import Finding, Verdict, worst_verdict
from fleetwatch.util.text import plural

Results = Mapping[str, Sequence[Finding]]  # by host


def check(
    hosts: Annotated[
        list[str] | None,
        typer.Argument(metavar="HOST...", help="host, user@host:port, or a range: gpu[01-16]."),
    ] = None,
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: as ~/.ssh/config says.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=65535, help="Default: the same.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="FILE", help="Default: the agent and ~/.ssh/config.")
    ] = None,
    bastion: Annotated[
        str | None,
        typer.Option(metavar="HOST", help="Reach them all through this user@host:port."),
    ] = None,
    hostfile: Annotated[
        str | None, typer.Option(metavar="FILE", help="One host a line; - is standard input.")
    ] = None,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="How long a host's probe may take. Default: 30s."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Judge some hosts over SSH, and change nothing. Needs no config.

    Exits 0 if all are healthy or only warn, 1 if any is not, 2 for bad usage.

    Example: fleetwatch check 'gpu[01-16]' ubuntu@10.1.0.4:2222
    """
    from fleetwatch.cli import process
    from fleetwatch.services.check import hosts_given, probe_hosts, ssh_settings

    async def work() -> ExitCode:
        settings = ssh_settings(user, port, key, bastion, timeout)
        results = await probe_hosts(hosts_given(hosts or (), hostfile), settings)
        all_fit = all(worst_verdict(findings).is_fit for findings in results.values())
        code = ExitCode.OK if all_fit else ExitCode.ATTENTION
        if as_json:
            say(_document(results, code))
        else:
            from fleetwatch.reports import terminal  # only now, so that probing starts sooner

            say(f"{terminal.findings_table(results)}\n{_summary(results)}")
        return code

    process.run_and_exit(work(), as_json=as_json)


def _document(results: Results, code: ExitCode) -> str:
    machines = [
        {
            "name": host,
            "verdict": worst_verdict(found),
            "findings": [finding.as_json() for finding in found],
        }
        for host, found in results.items()
    ]
    return json.dumps({"machines": machines, "exit_code": code}, indent=2)


def _summary(results: Results) -> str:
    verdicts = Counter(map(worst_verdict, results.values()))
    counts = (
        f"{verdicts[verdict]:,} {verdict}" for verdict in reversed(Verdict) if verdicts[verdict]
    )
    return f"{plural(len(results), 'host')}: {', '.join(counts)}"
