"""Why something failed: from a name and a time to an answer.

`evidence` resolves the name, and gathers its interruptions. For a job or a task, `failures` finds
the run that failed and `job_cause` decides which interruptions caused it. For a machine or a fleet,
`machine_history` finds the latest interruption. `answer` puts the result in words.
"""

from collections.abc import Sequence
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_events import CloudEventKind
from fleetwatch.model.cloud_tasks import CloudTask
from fleetwatch.model.jobs import JOBS
from fleetwatch.policy import cloud_tasks
from fleetwatch.reports.interruptions import Interruption
from fleetwatch.reports.times import Period, TimeFormatter, seconds_of
from fleetwatch.reports.why import evidence, failures, job_cause, machine_history
from fleetwatch.reports.why.answer import Answer, Conclusion
from fleetwatch.reports.why.evidence import LOOK_BACK, Sources, Subject
from fleetwatch.reports.why.failures import FailedRun
from fleetwatch.store.queries import EventFilter
from fleetwatch.util.text import plain

_NEAR = 10 * 60  # people remember times roughly
_CANDIDATES = 200


async def why(typed: str, at: Period | None, sources: Sources) -> Answer:
    """Explain the failure or interruption of whatever `typed` names. Raises BadName."""
    since = at.start - 86400 if at else sources.now - LOOK_BACK
    subject = await evidence.find_subject(typed, sources, since)
    fleet = next(fleet for fleet in sources.fleets if fleet.name == subject.fleet)
    if subject.kind in ("machine", "fleet"):
        answer = await _of_machines(subject, fleet, at, sources)
    else:
        answer = await _of_job_or_task(subject, fleet, at, sources, since)
    cloud_history = sources.cloud_histories.get(fleet.name)
    answer.problems = [cloud_history.problem] if cloud_history and cloud_history.problem else []
    if answer.problems and not (answer.facts and answer.facts.cloud_history):
        answer.sentences.append(f"The cloud could not be asked: {plain(answer.problems[0])}")
    return answer


async def _of_machines(
    subject: Subject, fleet: Fleet, at: Period | None, sources: Sources
) -> Answer:
    facts = await machine_history.gather_history(subject, fleet, at, sources)
    if subject.kind == "fleet":
        found = [
            *await _job_failures(subject, at, sources),
            *_task_failures(await _tasks(subject, at, sources)),
        ]
        failure, interruptions = (
            _nearest(found, at),
            machine_history.latest_interruptions(facts, at),
        )
        unexpected = [
            interruption
            for interruption in interruptions
            if not (fleet.by_api_alone and interruption.what is CloudEventKind.DELETED)
        ]
        if failure and _is_meant(failure, unexpected, at):
            return await job_cause.explain(subject, fleet, failure, sources)
    return await machine_history.explain(subject, facts, at, sources)


def _is_meant(failure: FailedRun, interruptions: Sequence[Interruption], at: Period | None) -> bool:
    """Whether a question about a fleet is about this failure, and not its last interruptions."""
    if at:
        return at.distance(failure.at) <= _NEAR
    return not interruptions or interruptions[0].earliest <= failure.at + _NEAR


async def _of_job_or_task(
    subject: Subject, fleet: Fleet, at: Period | None, sources: Sources, since: float
) -> Answer:
    known: list[CloudTask] = []
    if subject.kind == "job":
        found = await _job_failures(subject, at, sources)
    else:
        known = await _tasks(subject, at, sources)
        is_final = subject.kind == "task" and known and known[0].state == "completed"
        coverage = await sources.coverage(fleet)
        if not is_final and not coverage.is_current:
            await sources.ask_cloud(fleet, since)
            known = await _tasks(subject, at, sources)
        found = _task_failures(known)
    failure = _nearest(found, at)
    if failure is None:
        return Answer(subject, Conclusion.NO_FAILURE, [await _no_failure(subject, known, sources)])
    answer = await job_cause.explain(subject, fleet, failure, sources)
    if at and at.distance(failure.at) > _NEAR:
        asked = TimeFormatter(sources.now)(at.start)
        answer.sentences.insert(0, f"No failure is known near {asked}; this is the nearest.")
    return answer


def _nearest(found: Sequence[FailedRun], at: Period | None) -> FailedRun | None:
    return min(found, key=lambda run: (at.distance(run.at) if at else 0, -run.at), default=None)


def _task_failures(known: Sequence[CloudTask]) -> list[FailedRun]:
    return [failure for task in known for failure in failures.of_task(task)]


def _around(event_filter: EventFilter, at: Period | None) -> list[EventFilter]:
    """Filters whose last matches are near `at`, allowing for events being logged a little late."""
    if at is None:
        return [event_filter]
    return [*(replace(event_filter, until=at.end + late) for late in (0, _NEAR)), event_filter]


async def _job_failures(subject: Subject, at: Period | None, sources: Sources) -> list[FailedRun]:
    having = [("job", subject.name)] if subject.kind == "job" else []
    wanted = EventFilter(fleets=[subject.fleet], kinds=failures.JOB_KINDS, having=having)
    found = []
    for event_filter in _around(wanted, at):
        entries = await sources.store.history.events(event_filter, last=_CANDIDATES)
        found += [entry for entry in entries if failures.is_failure(entry)]
    nearest = sorted(
        found, key=lambda entry: (at.distance(seconds_of(entry["ts"])) if at else 0, -entry["seq"])
    )
    return [await failures.of_job(entry, sources.store) for entry in nearest[:1]]


async def _tasks(subject: Subject, at: Period | None, sources: Sources) -> list[CloudTask]:
    """The tasks that the subject may mean, from the store and from the cloud if it was asked."""

    def is_meant(key: str) -> bool:
        return subject.kind == "fleet" or subject.name in (key, key.partition("/")[0])

    store, keys = sources.store, {subject.name}
    if subject.kind != "task":
        for event_filter in _around(EventFilter(fleets=[subject.fleet], kinds=["task.failed"]), at):
            entries = await store.history.events(event_filter, last=_CANDIDATES)
            keys.update(filter(is_meant, (entry["evidence"]["task"] for entry in entries)))
    if subject.kind == "batch-job" and len(keys) == 1:
        keys.update(
            filter(is_meant, await store.history.keys(subject.fleet, cloud_tasks.CLOUD_TASKS))
        )
    known: dict[str, CloudTask] = {}
    for key in keys:
        known |= await store.documents(subject.fleet, cloud_tasks.CLOUD_TASKS, key)
    cloud_history = sources.cloud_histories.get(subject.fleet)
    for task in cloud_history.tasks if cloud_history else ():
        if is_meant(task.key):
            known[task.key] = cloud_tasks.merge_task(known.get(task.key), task)
    return list(known.values())


async def _no_failure(subject: Subject, known: Sequence[CloudTask], sources: Sources) -> str:
    name = plain(subject.name)
    if subject.kind == "batch-job":
        return f"No task of Batch job {name} is known to have failed."
    if subject.kind == "task":
        state = "it succeeded" if known[0].state == "completed" else f"it was last {known[0].state}"
        return f"Task {name} is not known to have failed: {plain(state)}."
    job = (await sources.store.documents(subject.fleet, JOBS, subject.name)).get(subject.name)
    if job is None:
        return f"fleetwatch has never run job {name}. Ask about its fleet, {subject.fleet}."
    reason = job.block.reason if job.block else job.generation and job.generation.reason
    said = f"{job.phase}: {plain(reason)}" if reason else job.phase
    return f"Job {name} is not known to have failed. When last checked, it was {said}."
