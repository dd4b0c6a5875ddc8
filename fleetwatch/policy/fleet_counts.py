"""Counts of a fleet's machines by category, so that no decision has to scan the fleet.

The engine keeps them in `Situation.counts`. Whenever a record changes, it subtracts the record's
old categories and adds its new ones. The repair limit's categories are in `disruption_budget`.
"""

from collections import Counter
from collections.abc import Collection

from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.vacancies import Vacancy
from fleetwatch.policy import disruption_budget, idle, log_symptoms

RUNNING = "running"
IN_DOUBT = "in doubt"  # a direct read is about to say whether it runs
ANSWERING = "answering"
SILENT = "silent"
SILENT_SINCE_BOOT = "silent since a recent boot"

# Each of these is followed by a fault's code.
SHOWS = "shows:"
REPAIR_DUE = "fault:"  # the fault shows, and its repair is due or under way
UNDER_REPAIR = "under repair:"
ON_PROBATION = "on probation:"

_WIDESPREAD_PERCENT = 30
_WIDESPREAD_AT_LEAST = 3


def categories_of(record: MachineRecord) -> set[str]:
    """Every category that this machine is counted in."""
    if record.departed:
        return set()
    categories = disruption_budget.budget_categories(record) | _fault_categories(record)
    categories.update(log_symptoms.categories_of(record))
    if record.machine.power is Power.RUNNING:
        categories.add(RUNNING)
        if record.is_unreachable:
            categories.add(SILENT_SINCE_BOOT if record.booting_since else SILENT)
        elif record.boot_id and record.findings is not None and not record.machine.is_windows:
            categories.add(ANSWERING)
    if record.in_doubt:
        categories.add(IN_DOUBT)
    return categories


def categories_of_vacancy(vacancy: Vacancy) -> set[str]:
    """A machine that we replaced is under repair until its successor has been judged."""
    categories = disruption_budget.vacancy_budget_categories(vacancy)
    if vacancy.holds_slot:
        categories |= _for_codes(vacancy.codes, SHOWS, REPAIR_DUE, UNDER_REPAIR)
    return categories


def is_widespread(machines: int, of: int) -> bool:
    """Whether so many machines are affected that they probably share one cause."""
    return machines >= _WIDESPREAD_AT_LEAST and machines * 100 > of * _WIDESPREAD_PERCENT


def most_machines_answer(counts: Counter[str]) -> bool:
    """Whether some machine answers, and at most half of those that run are silent."""
    silent = counts[SILENT] + counts[SILENT_SINCE_BOOT]
    return counts[ANSWERING] > 0 and silent * 2 <= counts[RUNNING]


def _fault_categories(record: MachineRecord) -> set[str]:
    codes = {fault.code for fault in record.faults}
    categories = {SHOWS + code for code in codes}
    # Count a repair that is nearly due, or a storm would show only after its first repairs.
    if codes and (idle.is_due(record) or idle.awaits_second_probe(record)):
        categories |= _for_codes(codes, REPAIR_DUE)
    repair = record.repair
    if repair and repair.need.remedy.is_limited and not repair.need.order:
        categories |= _for_codes(repair.codes, SHOWS, REPAIR_DUE, UNDER_REPAIR)
    if record.probation and record.machine.power is Power.RUNNING:
        categories |= _for_codes(record.probation.codes, SHOWS, REPAIR_DUE, ON_PROBATION)
    return categories


def _for_codes(codes: Collection[str], *prefixes: str) -> set[str]:
    return {prefix + code for prefix in prefixes for code in codes}
