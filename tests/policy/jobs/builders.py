"""Builders for the tables of job policy.

Machines and members are given as lists. The machine at position N is vmN, and the member at
position N has rank N and is on vmN, unless it has `on`. Unless a case says otherwise, the fleet is
in repair mode, and every machine has just been read, probed and searched.
"""

from dataclasses import replace

import pytest

from fleetwatch.config.settings import JobSettings
from fleetwatch.model.health import Urgency, Verdict
from fleetwatch.model.jobs import (
    EndCause,
    Generation,
    JobOrder,
    JobPhase,
    JobRecord,
    LaunchState,
    Member,
    MemberCall,
    MemberLoss,
    MemberReply,
    MemberStage,
)
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.model.moment import Moment
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.policy.jobs.decide import decide_job
from fleetwatch.policy.jobs.situation import JobSituation
from tests.policy.builders import (
    BOOT,
    MINUTE,
    NOW,
    a_finding,
    a_fleet,
    a_machine,
    a_record,
    a_repair,
    a_situation,
    an_off_record,
    counts_of,
)

# Machines.
GOOD = a_record()
WARNED = a_record(a_finding("check.disk", Verdict.WARN))
BAD_GPU = a_record("xid.79")
IDLE_FAULT = a_record(a_finding("xid.79", urgency=Urgency.IDLE))
IN_REPAIR = a_record(*IDLE_FAULT.findings, repair=a_repair())
NOTICE = a_record("notice.eviction")
UNREACHABLE = a_record("ssh.unreachable")
BOOTING = a_record(findings=None, booting_since=NOW - 5)
GOING_OFF = a_record(machine=a_machine(power=Power.STOPPING))
EVICTED = an_off_record(StopCause.EVICTED)
PUT_DOWN = an_off_record(down=True)

# Members, as the fields in which they differ from one that has run for ten minutes.
RUNNING = {}
LAUNCHING = {"stage": MemberStage.LAUNCHING}
STOPPING = {"stage": MemberStage.STOPPING, "stop_since": NOW - 1}
SILENT = {"silent_since": NOW - MINUTE}
DEAD = {"stage": MemberStage.DEAD, "ended": NOW - 10}
LOST = DEAD | {"loss": MemberLoss.EVICTED, "detail": "was evicted"}
FINISHED = DEAD | {"exited": True, "status": 0}
FAILED = DEAD | {"exited": True, "status": 1, "detail": "exited 1", "exit_seen_at": NOW - 10}

NO_ANSWER = MemberReply(LaunchState.SILENT)
OVER = MemberReply(LaunchState.OVER)


def case(rule, expected, **given):
    return pytest.param(given, expected, id=rule)


def table(*cases):
    return pytest.mark.parametrize(("given", "expected"), cases)


def exited(status, **fields):
    return MemberReply(LaunchState.OVER, status, **fields)


def a_job_order(kind, at=NOW, **fields):
    return JobOrder(kind, "ann", at, **fields)


def a_spec(**keys):
    return JobSettings.model_validate({"name": "llm", "fleet": "tiles", "command": "train"} | keys)


def a_member(rank, on=None, **fields):
    name = on or f"vm{rank}"
    member = Member(f"id-{name}", name, "127.0.0.1", rank, BOOT, NOW - 10 * MINUTE, rank + 1)
    return replace(member, **{"stage": MemberStage.RUNNING} | fields)


def a_generation(*members, **fields):
    ranked = tuple(a_member(rank, **member) for rank, member in enumerate(members))
    generation = Generation("llm", 1, "train", "each", "all", NOW - 10 * MINUTE, ranked, "first")
    return replace(generation, **{"size": len(members), "fleet": "tiles"} | fields)


def a_job(generation=None, **fields):
    """It runs if its generation has not ended, and otherwise waits."""
    is_live = generation and generation.ended is None
    job = JobRecord("llm", "tiles", JobPhase.RUNNING if is_live else JobPhase.WAITING, generation)
    return replace(job, **fields)


def running_job(*members, **fields):
    """The keywords are its generation's."""
    return a_job(a_generation(*members, **fields))


def ended_job(*members, cause=EndCause.LOST, **fields):
    """The keywords are its record's."""
    return a_job(a_generation(*members, ended=NOW - 1, cause=cause), **fields)


def a_stray(rank, on, generation=None, **fields):
    member = a_member(rank, on, **fields)
    return replace(a_generation(token="stray", **generation or {}), members=(member,))


def ids(*names):
    return {f"id-{name}" for name in names}


def a_job_situation(machines=(GOOD,) * 3, *, specs=(), fleet=None, held=(), within=None, **fields):
    """`fleet` has keys of its config, and `within` has fields of the fleet's own situation."""
    records = {}
    for number, record in enumerate(machines):
        names = {"id": f"id-vm{number}", "name": f"vm{number}"}
        machine = replace(record.machine, **names, private_address=f"127.0.0.{number + 1}")
        records[machine.id] = replace(record, machine=machine)
    fleet_situation = a_situation(
        fleet=a_fleet(**fleet or {}).with_jobs(specs),
        machine=None,
        counts=counts_of(*records.values()),
        **within or {},
    )
    defaults = {
        "checked": dict.fromkeys(records, NOW),
        "blocked": dict.fromkeys(ids(*held), Block(BlockCode.HOLD, "ann holds it")),
    }
    return JobSituation(fleet_situation, Moment(NOW, NOW), records, **defaults | fields)


OBSERVE = {"mode": "observe"}


def decide(job=None, *, spec=None, is_removed=False, replies=None, order=None, **situation):
    """`spec` has the keys of a job of size 2 in which it differs. `replies` is by machine name."""
    job = job or a_job()
    specs = [] if is_removed else [a_spec(**{"size": 2} | (spec or {}))]
    by_launch = {
        generation.key_of(member): replies[member.machine]
        for generation in filter(None, (job.generation, *job.strays))
        for member in generation.members
        if member.machine in (replies or {})
    }
    settings = specs[0] if specs else None
    return decide_job(
        job, settings, a_job_situation(specs=specs, **situation), by_launch, order, "next"
    )


def _called(decision, kind):
    members = decision.job.generation.members if decision.job.generation else ()
    own = [members[rank] for rank, call in decision.calls.items() if call is kind]
    strays = [stray.members[0] for stray, call in decision.stray_calls if call is kind]
    return [member.machine for member in own + strays]


def launched(decision):
    """The machines that get a launch, by rank."""
    return _called(decision, MemberCall.LAUNCH)


def stopped(decision):
    return _called(decision, MemberCall.STOP)


def waits_for(decision):
    return decision.job.block and decision.job.block.code


def attention(decision):
    return decision.job.concern and decision.job.concern.code
