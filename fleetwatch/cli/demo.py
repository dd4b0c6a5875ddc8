"""`fleetwatch demo`."""

from typing import Annotated

import typer

from fleetwatch.cli.output import say
from fleetwatch.config.lab_choices import DEFAULT_DEMO_CLOUD, DemoCloud, Scenario
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services import UsageError

_TIME_TO_CLEAR_UP = 45


def demo(
    scenario: Annotated[
        str,
        typer.Argument(
            metavar="SCENARIO", help="Which story.", autocompletion=lambda: list(Scenario)
        ),
    ] = Scenario.NIGHT.value,
    cloud: Annotated[DemoCloud, typer.Option(help="Which pretend cloud.")] = DEFAULT_DEMO_CLOUD,
    web: Annotated[
        bool, typer.Option("--web", help="Serve the page, go slowly, and carry on until Ctrl-C.")
    ] = False,
    machines: Annotated[
        int | None,
        typer.Option(metavar="N", min=3, max=200, help="The size of the straggler's fleet."),
    ] = None,
) -> None:
    """Watch the real fleetwatch look after a pretend fleet.

    \b
    night      a spot machine is evicted, lands on a bad card, and is moved
    lost-head  a training job loses its head, and resumes under a new one
    lost-node  an MPI job loses a node, is relaunched, and `why` explains
    straggler  one of 125 machines offers no SSH, and `wait` reboots it
    batch      a 20-node task fails on Azure Batch, and `why` explains

    It uses loopback only, leaves nothing behind, and exits 0 if the lab
    shows that the story ended well.

    Example: fleetwatch demo lost-head --cloud ec2 --web
    """
    from fleetwatch.cli import process
    from fleetwatch.lab import LabError
    from fleetwatch.lab.demo import choose_demo, run_demo

    async def work() -> ExitCode:
        try:
            make_demo = choose_demo(scenario, cloud, machines)
        except LabError as error:
            raise UsageError(str(error)) from None
        interrupted = process.stop_event(ExitCode.ATTENTION, _TIME_TO_CLEAR_UP)
        process.on_hangup(interrupted.set)
        went_well = await run_demo(make_demo, cloud, web, interrupted, say)
        return ExitCode.OK if went_well else ExitCode.ATTENTION

    process.run_and_exit(work())
