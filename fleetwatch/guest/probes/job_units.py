"""Follow job logs in the journal, which knows the boot of each line."""

import shlex
from collections.abc import Iterator
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.lines.relays import Names
from fleetwatch.guest.probe import Loss, Probe, assign, digest, find, with_bookmark, with_loss
from fleetwatch.guest.probes import job_lines
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report

_KEY, _NAME = "log_units", "the job's journal"
_FROM_NOW = "now"  # in place of a cursor, as "-" stands for the start of the boot

_FOLLOW = r"""
[ "$was" = "$boot" ] || [ "$was" = - ] || cursor=-
lines() {
    if [ "$cursor" = - ]; then journal; else journal --after-cursor="$cursor"; fi | tr '\r' '\n'
}
newest=$(journal -n 1 --show-cursor)
case $newest in
*'-- cursor: '*)
    newest=${newest##*-- cursor: }
    [ "$cursor" = now ] || [ "$cursor" = "$newest" ] || search journal
    printf 'cursor %s\n' "$newest" ;;
*)
    if [ -z "$(journalctl -b -q --system -n 1)" ]; then echo "denied the journal"
    elif [ "$cursor" = now ] && [ "$(journal && echo ok)" = ok ]; then echo "cursor -"
    fi ;;
esac
"""


def probes(record: Record, fleet: Fleet) -> Iterator[Probe]:
    if not fleet.log_units:
        return
    units = shlex.join(f"--unit={unit}" for unit in fleet.log_units)
    was, followed, cursor = record.bookmarks.get(_KEY, "- - -").split()
    if followed != digest(units):  # their lines so far are from before we first saw them
        was, cursor = "-", _FROM_NOW
    script = assign(was=was, cursor=cursor)
    script += f'journal() {{ journalctl -b -q -a --no-pager -o cat {units} "$@"; }}\n'
    names = Names.of(record.machine)
    script += job_lines.script(fleet, names, _FOLLOW)
    parse, lost = partial(_parse, fleet, names, digest(units)), partial(_lost, digest(units))
    yield Probe(_NAME, script, parse, lost, max_bytes=job_lines.MAX_BYTES)


def _parse(fleet: Fleet, names: Names, units: str, text: str, report: Report) -> Report:
    for cursor in find(r"cursor ([\w=;-]{1,300})", text):
        report = with_bookmark(report, _KEY, units, cursor[1])
    return job_lines.parse(fleet, names, text, report)


def _lost(units: str, loss: Loss, report: Report) -> Report:
    if loss is Loss.TIMED_OUT:  # a backlog too long to read in time would only grow
        report = with_bookmark(report, _KEY, units, _FROM_NOW)
    return with_loss(report, _NAME, loss)
