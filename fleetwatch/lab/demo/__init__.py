"""`fleetwatch demo`: choose a scenario, run it against a lab, and clear up however it ends."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from fleetwatch.config.lab_choices import DemoCloud, Scenario
from fleetwatch.lab import Lab, LabError
from fleetwatch.lab.demo import scenarios
from fleetwatch.lab.demo.harness import Demo, DemoFailed, Harness, Say
from fleetwatch.lab.model import CloudName
from fleetwatch.util.text import did_you_mean, plain

_DEMOS: dict[str, Callable[[Harness], Demo]] = {
    Scenario.NIGHT: scenarios.NightDemo,
    Scenario.LOST_HEAD: scenarios.LostHeadDemo,
    Scenario.LOST_NODE: scenarios.LostNodeDemo,
    Scenario.STRAGGLER: scenarios.StragglerDemo,
    Scenario.BATCH: scenarios.BatchDemo,
}
_CLOUDS: dict[DemoCloud, CloudName] = {DemoCloud.AZURE: "azure", DemoCloud.EC2: "ec2"}
_WEB_TIME_LIMIT = 600
_INTERRUPTED = "Interrupted."


def choose_demo(name: str, cloud: DemoCloud, machines: int | None) -> Callable[[Harness], Demo]:
    if name not in _DEMOS:
        hint = did_you_mean(name, _DEMOS) or f"; choose from {', '.join(_DEMOS)}"
        raise LabError(f'there is no scenario "{plain(name, 60)}"{hint}')
    if name == Scenario.BATCH:
        scenarios.require_batch_support(_CLOUDS[cloud])
    if machines is None:
        return _DEMOS[name]
    if name != Scenario.STRAGGLER:
        raise LabError(f"only the straggler scenario takes --machines; leave it out for {name}")
    return partial(scenarios.StragglerDemo, machines=machines)


async def run_demo(
    make_demo: Callable[[Harness], Demo],
    cloud: DemoCloud,
    web: bool,
    interrupted: asyncio.Event,
    say: Say,
) -> bool:
    """Returns whether the demo ended well."""
    with TemporaryDirectory(prefix="fleetwatch-demo-") as folder:
        async with Lab(Path(folder, "lab")) as lab:
            harness = Harness(Path(folder), lab, _CLOUDS[cloud], web, say)
            try:
                run = _run_with_page if web else _run_once
                return await run(make_demo(harness), interrupted)
            finally:
                await harness.close()


async def _run_once(demo: Demo, interrupted: asyncio.Event) -> bool:
    cut_short = await _run_until_interrupted(demo.run(), interrupted, demo.time_limit)
    await demo.harness.close()
    if (status := demo.harness.daemon_status) and cut_short != _INTERRUPTED:
        demo.harness.say(f"The daemon ended with status {status}.")
        return False
    return demo.conclude(cut_short)


async def _run_with_page(demo: Demo, interrupted: asyncio.Event) -> bool:
    cut_short = await _run_until_interrupted(demo.run(), interrupted, _WEB_TIME_LIMIT)
    if cut_short is None:
        if not demo.conclude(None):
            return False
        demo.harness.say(
            f"\nMore trouble is coming. Watch it at {demo.harness.page}, and end it with Ctrl-C.\n"
        )
        demo.harness.relaying = True
        cut_short = await _run_until_interrupted(demo.keep_causing_faults(), interrupted, None)
    if cut_short != _INTERRUPTED:
        demo.harness.say(f"\n{cut_short}")
    return cut_short == _INTERRUPTED


async def _run_until_interrupted(
    work: Coroutine[None, None, None], interrupted: asyncio.Event, seconds: float | None
) -> str | None:
    """Returns a message that says why the work ended early, or None if it finished."""
    working, waiting = asyncio.create_task(work), asyncio.create_task(interrupted.wait())
    await asyncio.wait([working, waiting], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    for task in (working, waiting):
        task.cancel()
    await asyncio.wait([working, waiting])
    try:
        working.result()
    except asyncio.CancelledError:
        return _INTERRUPTED if interrupted.is_set() else f"It did not end within {seconds} s."
    except DemoFailed as failure:
        return _INTERRUPTED if interrupted.is_set() else str(failure)
    return None
