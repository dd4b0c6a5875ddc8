"""A fleet's side tasks. A new one is a file here, and its line below."""

from fleetwatch.engine.errands.commands import CommandTracker
from fleetwatch.engine.errands.errand import Errand
from fleetwatch.engine.errands.explainer import Explainer
from fleetwatch.engine.errands.jobs import JobKeeper
from fleetwatch.engine.errands.queue import QueueReader
from fleetwatch.engine.errands.recruiter import Recruiter
from fleetwatch.engine.errands.tasks import TaskRecorder

ERRANDS: tuple[type[Errand], ...] = (
    QueueReader,
    Explainer,
    Recruiter,
    CommandTracker,
    TaskRecorder,
    JobKeeper,
)
