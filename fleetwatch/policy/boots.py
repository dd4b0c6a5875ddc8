"""How long a boot may take, and whether one is so new that it has no work to lose."""

from collections.abc import Sequence
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.health import Finding, Verdict
from fleetwatch.model.observations import NewBoot
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report
from fleetwatch.policy import idle
from fleetwatch.policy.situation import Situation

_SEVERAL_GPUS = 15 * 60
_MARGIN = 1.5  # over its own slowest boot
_LONGEST = 60 * 60

_SEEN_LATELY = 30 * 60
_SAME_BOOT = 60  # two readings of one boot's uptime date it within this
_FIRST_PROBE_LASTS = 10 * 60  # while nvidia-smi or a check of the boot has yet to answer
_WORK_TAKES_HOLD = 5 * 60


def grace(record: Record, fleet: Fleet) -> float:
    """How long its boot may be silent. A `boot_grace` that the user sets is taken as it is."""
    machine = record.machine
    if "boot_grace" in fleet.model_fields_set:
        return fleet.boot_grace
    if machine.initializing:
        return _LONGEST
    has_several_gpus = fleet.gpus_of(machine.size) or record.most_gpus > 1
    by_size = fleet.bare_metal_boot(machine.size) or (_SEVERAL_GPUS if has_several_gpus else 0)
    allowed = max(fleet.boot_grace, by_size, record.boot_took * _MARGIN)
    # The boot that we cut short may only have been slow.
    return min(2 * allowed if record.rebooted_for_silence else allowed, _LONGEST)


def took(before: Record, report: Report) -> float:
    """Its slowest boot, now that a new one has answered. Only a silence that we saw counts."""
    was_silent = before.is_unreachable and (report.uptime or 0) < _LONGEST
    return max(before.boot_took, report.uptime or 0) if was_silent else before.boot_took


def at_first_answer(
    before: Record, report: Report, situation: Situation, *, owes_ready: bool
) -> NewBoot | None:
    is_young = report.uptime is not None and report.uptime < situation.fleet.boot_grace
    # One that is at work has not waited for its `ready`.
    awaits_ready = owes_ready and not idle.is_busy(report)
    is_new = is_young or awaits_ready or _followed_what_we_saw(before, report, situation)
    return NewBoot(situation.now) if is_new else None


def with_findings(
    record: Record, findings: Sequence[Finding], busy: bool | None, now: float
) -> NewBoot | None:
    """Keep the faults of a new boot's first probe, for as long as it has no work to lose."""
    boot = record.new_boot
    if boot is None:
        return None
    may_be_working = busy or (busy is None and record.unready is None)
    has_work = may_be_working and record.repair is None
    if boot.judged_at is None:
        if has_work and now > boot.seen_at + _FIRST_PROBE_LASTS:
            return None
        codes = {*boot.codes, *(finding.code for finding in findings if finding.verdict.is_fault)}
        is_whole = all(finding.verdict is not Verdict.UNKNOWN for finding in findings)
        boot = replace(boot, codes=tuple(sorted(codes)), judged_at=now if is_whole else None)
        return boot if boot.codes or not is_whole else None
    return None if has_work and now > boot.judged_at + _WORK_TAKES_HOLD else boot


def _followed_what_we_saw(before: Record, report: Report, situation: Situation) -> bool:
    """Whether we saw the machine off, or in another boot, within the last half hour."""
    if report.uptime is None:
        return False
    peers, booted_at = situation.peers, situation.now - report.uptime
    if before.booted_at is None:
        saw_it_before = (before.up_since or 0) > before.adopted_at
    else:
        saw_it_before = booted_at > before.booted_at + _SAME_BOOT
    # If it booted while no fleetwatch ran, we last saw it when the one before us did.
    was_watched = booted_at >= peers.watched_since
    last_seen = booted_at if was_watched else min(peers.listed_before or 0, booted_at)
    return saw_it_before and situation.now < last_seen + _SEEN_LATELY
