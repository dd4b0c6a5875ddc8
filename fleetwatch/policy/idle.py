"""When a machine whose running work survives its fault may be repaired.

Such a fault has the urgency `idle`. `after_probe` follows the machine's use in an `IdleWait`, and
`is_due` says whether that wait is over.
"""

from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.health import ProbeResult, Urgency
from fleetwatch.model.machine_record import IdleWait, MachineRecord, UsageSample
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import duration

ALERT_AFTER = 3600  # of waiting
_SECOND_PROBE_AFTER = 10
# A worker on a bad card may hold it open and compute nothing.
_LOW_USE_PERCENT = 5
_LOW_USE_FOR = 10 * 60
_SAMPLES_APART = 10
_LONGEST_GAP = 65 * 60  # between samples, so that hourly sweeps still add up


def is_busy(result: ProbeResult) -> bool | None:
    """Whether work runs on its GPUs. None if the probe cannot tell."""
    # In a container, or without permission, nvidia-smi lists no processes. The kernel still knows.
    if result.provisioning or result.cuda_in_use or any(gpu.busy for gpu in result.gpus or ()):
        return True
    listed_idle = result.gpus and all(gpu.busy is False for gpu in result.gpus)
    return False if listed_idle or result.cuda_in_use is False else None


def is_due(record: MachineRecord) -> bool:
    """Whether running work no longer delays the machine's repair."""
    if record.urgency is Urgency.NOW:
        return True
    wait, cordon = record.idle_wait, record.cordon
    return bool(wait and wait.due_since is not None and not (cordon and cordon.delays_repair))


def has_outlasted_max_wait(record: MachineRecord, situation: Situation) -> bool:
    wait, max_wait = record.idle_wait, situation.fleet.limits.max_wait
    if wait is None or wait.due_since is None or max_wait is None:
        return False
    return situation.now >= wait.since + max_wait


def awaits_second_probe(record: MachineRecord) -> bool:
    """Whether one probe has found the machine idle, so that the next may end the wait."""
    wait = record.idle_wait
    is_idle = wait is not None and wait.idle_since is not None and wait.due_since is None
    return is_idle and record.urgency is Urgency.IDLE


def computes_nothing(record: MachineRecord) -> bool:
    """Whether a process holds a GPU with old ECC errors, but its measured use stays near zero."""
    wait = record.idle_wait
    return bool(wait and record.busy and _spans_long_enough(wait) and _shows_low_use(wait))


def why_work_ends(record: MachineRecord) -> str | None:
    """For the log: why a machine that is in use is repaired, though its work survives the fault."""
    wait = record.idle_wait
    if record.urgency is not Urgency.IDLE or not (wait and wait.due_since) or record.busy is False:
        return None
    if wait.has_worker:
        return "its worker is cheap to relaunch"
    if _is_hardly_used(wait):
        return f"its cards have shown no use for {duration(_LOW_USE_FOR)}"
    return "it may be in use, but has waited for max_wait"


def was_long_unwatched(situation: Situation) -> bool:
    """Whether what an earlier process saw of the machines' use is too old to build on."""
    peers = situation.peers
    return (peers.listed_before or situation.now) < peers.watched_since - _LONGEST_GAP


def second_probe_delay(fleet: Fleet) -> float:
    return min(_SECOND_PROBE_AFTER, fleet.interval)


def after_probe(
    record: MachineRecord, result: ProbeResult, situation: Situation
) -> IdleWait | None:
    """The wait after this probe. `record` has the new findings; `unknown` does not end a wait."""
    wait, now = record.idle_wait, situation.now
    if (record.is_fit and not record.repair) or not (wait or record.faults):
        return None
    wait = wait or IdleWait(now)
    if record.urgency is Urgency.NOW:
        return IdleWait(wait.since)
    job = situation.peers.jobs.get(record.machine.id)
    if job == "all":  # such a job is never ended for a fault that it survives
        return IdleWait(wait.since)

    peers, busy = situation.peers, is_busy(result)
    if was_long_unwatched(situation) and (wait.idle_since or now) < peers.watched_since:
        wait = replace(wait, idle_since=None, due_since=None)
    wait = replace(
        wait,
        idle_since=(wait.idle_since or now) if busy is False else None,
        samples=_with_sample(wait.samples, record, result, now),
        has_worker=job == "member",
    )
    # Draining the machine or ending its worker can hide the signs that ended the wait.
    stays_due = wait.due_since is not None and not busy and record.repair is not None
    # With the state lost, a job that must not be ended is known only once the search has found it.
    may_end = peers.are_jobs_known or wait.due_since is not None
    is_over = stays_due or wait.has_worker or (may_end and _is_wait_over(wait, situation))
    return replace(wait, due_since=(wait.due_since or now) if is_over else None)


def _is_wait_over(wait: IdleWait, situation: Situation) -> bool:
    now, max_wait = situation.now, situation.fleet.limits.max_wait
    if max_wait is not None and now >= wait.since + max_wait:
        return True
    if wait.idle_since is not None:
        # Two probes within a moment, as a tripwire's and a poll's can be, count as one.
        was_due = wait.due_since is not None
        return was_due or now >= wait.idle_since + second_probe_delay(situation.fleet) / 2
    return _is_hardly_used(wait)


def _is_hardly_used(wait: IdleWait) -> bool:
    is_unreadable = all(sample.use is None for sample in wait.samples)
    return _spans_long_enough(wait) and (is_unreadable or _shows_low_use(wait))


def _spans_long_enough(wait: IdleWait) -> bool:
    return bool(wait.samples) and wait.samples[-1].at >= wait.samples[0].at + _LOW_USE_FOR


def _shows_low_use(wait: IdleWait) -> bool:
    uses = [sample.use for sample in wait.samples if sample.use is not None]
    return bool(uses) and max(sum(uses) / len(uses), uses[-1]) < _LOW_USE_PERCENT


def _with_sample(
    samples: tuple[UsageSample, ...], record: MachineRecord, result: ProbeResult, now: float
) -> tuple[UsageSample, ...]:
    """The last 10 minutes of GPU use. It is tracked only for a machine with `ecc.unrepaired`."""
    if result.gpus is None:
        return samples
    if not record.has("ecc.unrepaired") or result.provisioning:
        return ()
    uses = (gpu.utilization for gpu in result.gpus if gpu.utilization is not None)
    sample = UsageSample(now, max(uses, default=None))
    if samples and now > samples[-1].at + _LONGEST_GAP:
        return (sample,)
    if len(samples) > 1 and now < samples[-2].at + _SAMPLES_APART:
        samples = samples[:-1]
    older = sum(earlier.at <= now - _LOW_USE_FOR for earlier in samples)
    return (*samples[max(older - 1, 0) :], sample)  # one older sample shows that the span is full
