"""The user's own checks, with Nagios's exit codes.

A check may outlast a probe, so it runs detached. Its folder in /tmp is its lock, and also holds its
result. A later probe copies the result into a bookmark and removes the folder.

Checks that run when idle or after a repair test the GPUs, so they take turns, and their own use of
the GPUs is not reported as work.
"""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from fleetwatch.config.probes import UserCheck
from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import (
    NoAnswer,
    Probe,
    assign,
    digest,
    find_lines,
    with_bookmark,
    with_no_answer,
)
from fleetwatch.guest.probes.boot import PROVISIONING
from fleetwatch.guest.probes.check_runner import (
    BLIND,
    DISTURBED,
    GAVE_WAY,
    RUNNER,
    TIMED_OUT,
    WATCHING_RUNNER,
)
from fleetwatch.model.health import ProbeResult, Symptom, Verdict
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.util.text import duration, plain

_LATEST_BOOT_CHECK = 3600  # seconds of uptime; after that, the machine is assumed to be working
_SHORT_WAIT = 1
_RERUN_AFTER = {"idle": 3600, "repair": 600}  # a repair check is rerun only until it passes
_LONGEST_SETTLE = 60  # so that an idle check does not start in the gap between two jobs
# Outcomes besides the runner's. These strings are stored in bookmarks.
_PENDING, _SKIPPED, _NOT_RUN = "owed", "skipped", "failed"
_ENDED = rf"ended (\d{{1,3}}|{TIMED_OUT}|{_NOT_RUN}|{GAVE_WAY}|{BLIND}|{DISTURBED})"

_SCRIPT = r"""
name=$tag$label mine=$root/tmp/fleetwatch-$(id -u)-$label
folder=$mine-$tag
for old in "$mine"-*; do [ "$old" = "$folder" ] || [ ! -O "$old" ] || rm -rf "$old"; done
is_ours() { [ -O "$folder" ] && [ ! -L "$folder" ]; }
is_running() {
    read -r pid <"$folder/pid" && read -r _ _ state _ <"/proc/$pid/stat" && [ "$state" != Z ]
}
is_taken() { case $taken in *"$name"*) ;; *) false ;; esac; }
if ! is_due; then
    is_ours && [ -e "$folder/done" ] && rm -rf "$folder"
    echo idle
elif [ ! -e "$folder" ] && { is_too_soon || is_taken; }; then
    echo busy
else
    was_running=
    is_running && was_running=yes
    if mkdir -m 700 "$folder"; then
        was_running=yes
        export name folder seconds command gives_way settle
        { setsid sh -c "$runner" </dev/null & echo $! >"$folder/pid"; } | timeout "$wait" cat
    fi
    [ "$was_running" ] && is_ours && [ -e "$folder/session" ] && [ ! -e "$folder/work" ] &&
        echo alone
    if ! is_ours; then echo "ended failed"
    elif [ -e "$folder/done" ] || { ! is_running && sleep 1 && ! is_running; }; then
        read -r status <"$folder/status"
        echo "ended ${status:-failed}"
        sed 's/^/| /' "$folder/said"
        : >"$folder/done"
        [ "$once" ] || rm -rf "$folder"
    else echo busy
    fi
fi
"""
_IS_IDLE = '! { read -r users <"$root/sys/module/nvidia_uvm/refcnt" && [ "$users" != 0 ]; }'


@dataclass(frozen=True, slots=True)
class _LastRun:
    """The bookmark: the latest run's result."""

    boot: str = "-"
    version: str = ""  # a digest of the command
    uptime: str = "0"
    outcome: str = _SKIPPED
    said: str = ""  # the start of the check's output, if it failed

    @property
    def has_result(self) -> bool:
        return self.outcome not in (_PENDING, _SKIPPED)


def check_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    for check in fleet.check:
        if check.every == "repair" and record.checks_owed_after is None:
            continue
        last, gives_way = _last_run(check, record), check.every == "idle"
        seconds = math.ceil(check.timeout)
        is_quick = check.timeout <= fleet.ssh.probe_timeout / 3 and not gives_way
        script = assign(
            label=digest(f"run {check.name}"),
            command=check.command,
            seconds=seconds,
            wait=seconds + 2 if is_quick else _SHORT_WAIT,
            # Keeps the folder until the result is known to be stored.
            once="yes" if check.every == "boot" else "",
            gives_way="yes" if gives_way else "",
            settle=math.ceil(min(fleet.interval, _LONGEST_SETTLE)) if gives_way else 0,
            runner=WATCHING_RUNNER if check.every in _RERUN_AFTER else RUNNER,
        )
        script += f"is_due() {{ {_due_condition(check, last, record, fleet)}; }}\n"
        script += f'is_too_soon() {{ {PROVISIONING} && [ "$uptime" -lt {fleet.boot_grace:.0f} ]; }}'
        parse, unanswered = partial(_parse, check, last), partial(_unanswered, check, last)
        yield Probe(f"the check {check.name}", script + _SCRIPT, parse, unanswered)


def _last_run(check: UserCheck, record: MachineRecord) -> _LastRun:
    last = _LastRun(*record.bookmarks.get(f"check.{check.name}", "").split(" ", 4))
    return last if last.version == digest(check.command) else _LastRun()


def _next_gpu_check(record: MachineRecord, fleet: Fleet) -> UserCheck | None:
    """The one idle or repair check that may start: the one that has waited longest."""
    is_owed = record.checks_owed_after not in (None, record.boot_id)
    if record.repair and not is_owed:
        return None
    ran_at = {}
    for check in fleet.check:
        if check.every == ("repair" if is_owed else "idle"):
            last = _last_run(check, record)
            last = last if last.boot == record.boot_id else _LastRun()
            if not (is_owed and last.outcome == "0"):
                ran_at[check] = int(last.uptime) if last.has_result else -1
    return min(ran_at, key=ran_at.__getitem__, default=None)


def _gpu_check_condition(
    check: UserCheck, last: _LastRun, record: MachineRecord, fleet: Fleet
) -> str:
    """It starts only in a boot that a probe has seen, since the turn is worked out for that one."""
    if not record.boot_id or check != _next_gpu_check(record, fleet):
        return "false"
    conditions = [f'[ "$boot" = {shlex.quote(record.boot_id)} ]']
    is_rerun = last.boot == record.boot_id and last.has_result
    if is_rerun:
        conditions.append(f'[ "$uptime" -ge {int(last.uptime) + _RERUN_AFTER[str(check.every)]} ]')
    if is_rerun or check.every == "idle":
        conditions.append(_IS_IDLE)
    return " && ".join(conditions)


def _due_condition(check: UserCheck, last: _LastRun, record: MachineRecord, fleet: Fleet) -> str:
    """A shell test of whether the check is due.

    A boot check runs only early in a boot, so that it never disturbs a job.
    """
    if check.every in _RERUN_AFTER:
        return f'[ -d "$folder" ] || {{ {_gpu_check_condition(check, last, record, fleet)}; }}'
    same_boot = f'[ "$boot" = {shlex.quote(last.boot)} ]'
    if check.every != "boot":
        return f'! {same_boot} || [ "$uptime" -ge {int(last.uptime) + int(check.every or 0)} ]'
    known = last.boot if last.version else record.boot_id
    if known:
        is_new_boot = f'[ "$boot" != {shlex.quote(known)} ]'
    else:
        is_new_boot = "false" if record.booting_since is None else "true"
    return (
        f"if {same_boot}; then {'true' if last.outcome == _PENDING else 'false'}; "
        f'elif [ -d "$folder" ]; then true; '
        f'elif {is_new_boot}; then [ "$uptime" -lt {_LATEST_BOOT_CHECK} ]; '
        f'else [ "$uptime" -lt {fleet.boot_grace:.0f} ] && {_IS_IDLE}; fi'
    )


def _parse(check: UserCheck, last: _LastRun, text: str, result: ProbeResult) -> ProbeResult:
    if last.boot != result.boot_id:
        last = _LastRun()
    if check.every in _RERUN_AFTER and find_lines("alone", text):
        result = _without_use(result)
    ended = find_lines(_ENDED, text)
    if ended and ended[0][1] == GAVE_WAY:
        last = last if last.has_result else _LastRun()
    elif ended:
        outcome = ended[0][1]
        said = " ".join(line[1] for line in find_lines(r"\| (.*)", text)).partition("|")[0]
        # A check that runs at every probe needs no time, so its bookmark does not keep changing.
        is_dated = check.every not in (None, "boot")
        uptime = str(int(result.uptime or 0) if is_dated else 0)
        last = _LastRun(
            uptime=uptime, outcome=outcome, said="" if outcome == "0" else plain(said, 200)
        )
    elif find_lines("busy", text):
        last = replace(last, outcome=_PENDING) if last.outcome == _SKIPPED else last
    elif not find_lines("idle", text):
        return _unanswered(check, last, NoAnswer.CUT_OFF, result)
    fields = (digest(check.command), last.uptime, last.outcome, last.said)
    return _with_outcome(check, last, with_bookmark(result, f"check.{check.name}", *fields))


def _without_use(result: ProbeResult) -> ProbeResult:
    """The check is all that uses the GPUs, so the machine has no work."""
    gpus = result.gpus and tuple(replace(gpu, busy=False, utilization=0) for gpu in result.gpus)
    return replace(result, gpus=gpus, cuda_in_use=False)


def _unanswered(
    check: UserCheck, last: _LastRun, why: NoAnswer, result: ProbeResult
) -> ProbeResult:
    result = with_no_answer(result, f"the check {check.name}", why)
    return _with_outcome(
        check, last if last.boot == result.boot_id else _LastRun(outcome=_PENDING), result
    )


def _with_outcome(check: UserCheck, last: _LastRun, result: ProbeResult) -> ProbeResult:
    if last.outcome == "0" and check.every == "repair":
        return replace(result, passed_checks=(*result.passed_checks, check.name))
    if last.outcome in ("0", _SKIPPED):
        return result
    if last.outcome == _PENDING:
        if check.every != "boot" or check.verdict == "warn":
            return result
        symptom = Symptom("probe.check_pending", f"its boot check {check.name} has not finished")
    else:
        what = {
            BLIND: "did not run, because nvidia-smi could not show that the machine is idle",
            DISTURBED: "failed, but other work was using the GPUs",
            TIMED_OUT: f"did not finish in {duration(check.timeout)}",
            _NOT_RUN: "could not run to its end; it needs room in /tmp",
        }.get(last.outcome, f"exited with status {last.outcome}")
        said = f": {last.said}" if last.said else ""
        symptom = Symptom(
            f"check.{check.name}",
            f"the check {check.name} {what}{said}".rstrip("."),
            {"status": last.outcome},
            Verdict(check.verdict) if last.outcome == "2" else Verdict.WARN,
        )
    return replace(result, symptoms=(*result.symptoms, symptom))
