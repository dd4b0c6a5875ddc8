"""The morning in ask mode, with four GPUs to a machine, repairs that wait, and idle machines."""

from dataclasses import replace

from fleetwatch.model.cordons import Cordon
from fleetwatch.model.health import Finding, Urgency, Verdict
from fleetwatch.model.idleness import Lull
from fleetwatch.model.modes import Mode
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.model.slurm import NodeMatch, SlurmNode
from tests.web.client import editing


def _with_four_gpus(record):
    (first,) = record.cards
    others = (
        replace(first, uuid=f"{first.uuid}-{index}", index=index, errors=0) for index in (1, 2, 3)
    )
    return replace(record, cards=(first, *others))


def _with_fault(record, gpu, code, message, urgency, block):
    finding = Finding(code, Verdict.MOVE, message, {"uuid": record.cards[gpu].uuid}, urgency)
    return replace(record, findings=(finding,), block=block, cordon=Cordon(urgency, code, message))


async def busy_morning(config):
    """Changes the stored state, and returns the config that goes with it."""
    async with editing(config) as edit:
        now = edit.clock().steady
        records = {name: _with_four_gpus(record) for name, record in edit.records.items()}
        lost = "GPU 2 has fallen off the bus (Xid 79)"
        unapproved = Block(BlockCode.APPROVAL, "nobody has approved it")
        records["a10-12"] = replace(
            _with_fault(records["a10-12"], 2, "xid.79", lost, Urgency.NOW, unapproved),
            faulty_since=now - 600,
            repeat_faults=3,
            slurm=NodeMatch(SlurmNode("gpu12", ("IDLE", "DRAIN"), "fleetwatch: xid.79")),
        )
        old = "GPU 1 (A10) has 28 uncorrectable ECC errors in its lifetime"
        busy = Block(BlockCode.BUSY, "its GPUs are in use")
        records["a10-19"] = replace(
            _with_fault(records["a10-19"], 1, "ecc.unrepaired", old, Urgency.IDLE, busy),
            faulty_since=now - 1500,
        )
        for name, lasted in (("a10-40", 2700), ("a10-41", 7200)):
            lull = Lull(since=now - lasted, boot_id=records[name].boot_id, is_idle=True)
            records[name] = replace(records[name], lull=lull)
        tallies = {
            key: replace(tally, count=0)
            if key in ("id-a10-12", "id-a10-40", "id-a10-41")
            else tally
            for key, tally in edit.state.work.tallies.items()
        }
        edit.state = replace(edit.state, work=replace(edit.state.work, tallies=tallies))
        await edit.save(*records.values(), listed_ago=0)
    fleet = config.fleet[0].model_copy(update={"mode": Mode.ASK})
    return config.model_copy(update={"fleet": type(config.fleet)([fleet])})
