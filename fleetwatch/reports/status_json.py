"""How things stand, for programs. These fields are public: add to them, and never change one."""

from typing import Any

from fleetwatch.model.event import timestamp
from fleetwatch.model.moment import Moment
from fleetwatch.policy.standing import Standing
from fleetwatch.reports.status import FleetStatus, Snapshot, since


def machine(standing: Standing) -> dict[str, Any]:
    record = standing.record
    repair = record.repair
    return {
        "name": record.machine.name,
        "id": record.machine.id,
        "fleet": record.fleet,
        "cloud": record.machine.cloud,
        "power": record.machine.power,
        "spot": record.machine.spot,
        "private_address": record.machine.private_address,
        "public_address": record.machine.public_address,
        "verdict": record.verdict,
        "urgency": record.verdict and record.urgency,
        "findings": [finding.as_json() for finding in standing.findings],
        "needs_attention": standing.needs_attention,
        "note": standing.note,
        "owed_start": record.owed_start,
        "parked": record.parking is not None,
        "down": record.down,
        "drained": record.is_drained,
        "repair": repair and {"remedy": repair.need.remedy, "step": repair.step},
    }


def status(snapshot: Snapshot) -> dict[str, Any]:
    at = snapshot.at
    machines = [each for fleet in snapshot.fleets for each in _machines(fleet, at)]
    unlisted = {"listed_at": None, "age_s": None, "stale": True, "since": None}
    return {
        "machines": [*(machine(each) | unlisted for each in snapshot.abandoned), *machines],
        "fleets": [_fleet(each, at) for each in snapshot.fleets],
        "problems": [
            {
                "fleet": each.fleet,
                "code": each.code,
                "message": each.message,
                "exit_code": each.exit_code,
            }
            for each in snapshot.problems
        ],
        "at": timestamp(at.wall),
        "stale": any(each.is_stale for each in snapshot.fleets),
        "exit_code": snapshot.exit_code,
    }


def _machines(fleet: FleetStatus, at: Moment) -> list[dict[str, Any]]:
    age = _age(fleet, at)
    return [
        machine(standing)
        | age
        | {
            "stale": fleet.is_out_of_date(standing.record.machine.id),
            "since": _time(since(standing.record), at),
        }
        for standing in fleet.machines
    ]


def _age(fleet: FleetStatus, at: Moment) -> dict[str, Any]:
    return {
        "listed_at": _time(fleet.state.listed_at, at),
        "age_s": fleet.age and round(fleet.age, 1),
        "stale": fleet.is_stale,
    }


def _fleet(fleet: FleetStatus, at: Moment) -> dict[str, Any]:
    holder = fleet.holder
    return {
        "name": fleet.name,
        "cloud": fleet.fleet.cloud,
        "mode": fleet.fleet.mode,
        "holder": holder and {"name": holder.name, "alive": holder.alive},
        **_age(fleet, at),
        "stale_after_s": round(fleet.stale_after),
        "live": fleet.is_live,
        "storms": [
            {"code": code, "batch": storm.batch, "failures": storm.failures}
            for code, storm in fleet.state.storms.items()
        ],
        "vacancies": [
            {
                "name": each.name,
                "machine_id": each.machine_id,
                "loss": each.loss,
                "since": _time(each.since, at),
            }
            for each in fleet.vacancies
        ],
        "holds": [
            {
                "machine_id": each.machine_id,
                "by": each.by,
                "reason": each.reason,
                "until": _time(each.until, at),
            }
            for each in fleet.holds
        ],
    }


def _time(steady: float | None, at: Moment) -> str | None:
    return timestamp(at.to_wall(steady)) if steady else None
