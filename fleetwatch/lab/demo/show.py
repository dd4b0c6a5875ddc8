"""One performance: choose the story, play it, give the verdict, and clear up however it ends."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from fleetwatch.config.lab_choices import DemoCloud, Scenario
from fleetwatch.lab import Lab, LabError
from fleetwatch.lab.demo import batch
from fleetwatch.lab.demo.lost_head import LostHead
from fleetwatch.lab.demo.lost_node import LostNode
from fleetwatch.lab.demo.night import Night
from fleetwatch.lab.demo.stage import Say, Stage, StoryFailed
from fleetwatch.lab.demo.story import Story
from fleetwatch.lab.demo.straggler import Straggler
from fleetwatch.lab.vm import CloudName
from fleetwatch.model.text import did_you_mean, plain

_STORIES: dict[str, Callable[[Stage], Story]] = {
    Scenario.NIGHT: Night,
    Scenario.LOST_HEAD: LostHead,
    Scenario.LOST_NODE: LostNode,
    Scenario.STRAGGLER: Straggler,
    Scenario.BATCH: batch.Batch,
}
_CLOUDS: dict[DemoCloud, CloudName] = {DemoCloud.AZURE: "azure", DemoCloud.EC2: "ec2"}
_WEB_TIME_LIMIT = 600
_INTERRUPTED = "Interrupted."


async def play(
    make_story: Callable[[Stage], Story],
    cloud: DemoCloud,
    web: bool,
    interrupted: asyncio.Event,
    say: Say,
) -> bool:
    """Returns whether the story ended well."""
    with TemporaryDirectory(prefix="fleetwatch-demo-") as folder:
        async with Lab(Path(folder, "lab")) as lab:
            stage = Stage(Path(folder), lab, _CLOUDS[cloud], web, say)
            try:
                return await (_with_page if web else _once)(make_story(stage), interrupted)
            finally:
                await stage.close()


def choose(name: str, cloud: DemoCloud, machines: int | None) -> Callable[[Stage], Story]:
    if name not in _STORIES:
        hint = did_you_mean(name, _STORIES) or f"; choose from {', '.join(_STORIES)}"
        raise LabError(f'there is no scenario "{plain(name, 60)}"{hint}')
    if name == Scenario.BATCH:
        batch.require_playable(_CLOUDS[cloud])
    if machines is None:
        return _STORIES[name]
    if name != Scenario.STRAGGLER:
        raise LabError(f"only the straggler scenario takes --machines; leave it out for {name}")
    return partial(Straggler, machines=machines)


async def _once(story: Story, interrupted: asyncio.Event) -> bool:
    cut_short = await _perform(story.play(), interrupted, story.time_limit)
    await story.stage.close()
    if (status := story.stage.daemon_status) and cut_short != _INTERRUPTED:
        story.stage.say(f"The daemon ended with status {status}.")
        return False
    return story.conclude(cut_short)


async def _with_page(story: Story, interrupted: asyncio.Event) -> bool:
    cut_short = await _perform(story.play(), interrupted, _WEB_TIME_LIMIT)
    if cut_short is None:
        if not story.conclude(None):
            return False
        story.stage.say(
            f"\nMore trouble is coming. Watch it at {story.stage.page}, and end it with Ctrl-C.\n"
        )
        story.stage.relaying = True
        cut_short = await _perform(story.encore(), interrupted, None)
    if cut_short != _INTERRUPTED:
        story.stage.say(f"\n{cut_short}")
    return cut_short == _INTERRUPTED


async def _perform(
    act: Coroutine[None, None, None], interrupted: asyncio.Event, seconds: float | None
) -> str | None:
    """Returns what cut it short, if anything did."""
    acting, waiting = asyncio.create_task(act), asyncio.create_task(interrupted.wait())
    await asyncio.wait([acting, waiting], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    for task in (acting, waiting):
        task.cancel()
    await asyncio.wait([acting, waiting])
    try:
        acting.result()
    except asyncio.CancelledError:
        return _INTERRUPTED if interrupted.is_set() else f"It did not end within {seconds} s."
    except StoryFailed as failure:
        return _INTERRUPTED if interrupted.is_set() else str(failure)
    return None
