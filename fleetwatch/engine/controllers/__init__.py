"""A fleet's background controllers. To add one, write a module here and list it below."""

from fleetwatch.engine.controllers.base import Controller
from fleetwatch.engine.controllers.capacity import CapacityController
from fleetwatch.engine.controllers.causes import CauseController
from fleetwatch.engine.controllers.cloud_tasks import CloudTaskController
from fleetwatch.engine.controllers.commands import CommandController
from fleetwatch.engine.controllers.comparisons import ComparisonController
from fleetwatch.engine.controllers.consoles import ConsoleController
from fleetwatch.engine.controllers.jobs import JobController
from fleetwatch.engine.controllers.queue_outliers import QueueController
from fleetwatch.engine.controllers.slurm import SlurmController
from fleetwatch.engine.controllers.spot_requests import SpotRequestController
from fleetwatch.engine.controllers.vacancies import VacancyController

CONTROLLERS: tuple[type[Controller], ...] = (
    QueueController,
    SlurmController,
    ComparisonController,
    CauseController,
    ConsoleController,
    SpotRequestController,
    CapacityController,
    VacancyController,
    CommandController,
    CloudTaskController,
    JobController,
)
