"""Notice a restart, a reimage or a new host that came and went with no outage that we saw."""

from fleetwatch.model.cloud_events import CloudEventKind, InterruptionSign
from fleetwatch.model.events import Change, timestamp
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.probe_result import ProbeResult
from fleetwatch.policy import gpus

CLOCKS_DIFFER = 5
NEW_HOST_KEY_WINDOW = 3600  # for how long after a reimage a new host key is expected


def was_restarted(record: MachineRecord, machine: Machine) -> bool:
    """Whether the cloud dates a later start than it did, and no probe has seen that boot."""
    before, after = record.machine.started_at, machine.started_at
    if before is None or after is None or record.outage:
        return False
    # By both clocks: ours may have been set, and the first release did not store the skew.
    is_later = after + machine.skew > before + record.machine.skew + 1 and after > before + 1
    is_known = record.boot_id and (record.booted_at or 0) > after - CLOCKS_DIFFER
    return is_later and not is_known


def notice_from_cloud(change: Change, before: MachineRecord, now: float) -> Change:
    was, machine = before.machine, change.record.machine
    if was.disk and machine.disk and was.disk != machine.disk:
        change = change.set(new_key_until=now + NEW_HOST_KEY_WINDOW, boot_id=None)
        if before.doubts_key:
            return change  # its new host key has told of it already
        evidence = {"disk": machine.disk, "was": was.disk}
        return _reprovisioned(change, "it has a new OS disk", InterruptionSign.DISK, evidence)
    if machine.undergoing and machine.undergoing is not was.undergoing:
        return _shown(change, machine)
    was_up = was.power in (Power.RUNNING, Power.STOPPING) or before.boot_id
    if before.outage or not was_up:
        return change
    if machine.power is Power.STARTING:
        return log_reboot(change, "the cloud shows it starting, and fleetwatch did not restart it")
    if was_restarted(before, machine) and not before.repair:
        return log_reboot(change, "the cloud shows a new start, and fleetwatch did not restart it")
    return change


def log_reboot(change: Change, reason: str, **evidence: object) -> Change:
    change = change.set(may_have_moved=True)
    return change.log("machine.rebooted", reason, evidence=evidence).ask(InterruptionSign.BOOT)


def notice_other_gpus(change: Change, report: ProbeResult) -> Change:
    record = change.record
    if not record.may_have_moved or report.gpus is None:
        return change
    change = change.set(may_have_moved=False)
    now_cards = gpus.read_cards(report.gpus, record.cards)
    if gpus.compare_cards(record.cards, now_cards) is not gpus.Hardware.CHANGED:
        return change
    evidence = {
        "cards": [card.uuid for card in now_cards],
        "was": [card.uuid for card in record.cards],
    }
    reason = "it came back with other GPUs, so it is on another host"
    return change.log("machine.reprovisioned", reason, code="host_changed", evidence=evidence)


def notice_new_host_key(change: Change, report: ProbeResult, now: float) -> Change:
    record = change.record
    if not any(symptom.code == "ssh.host_key_changed" for symptom in report.symptoms):
        return change.set(doubts_key=False) if report.boot_id else change
    if now < record.new_key_until:
        change = change.set(new_key_until=0, doubts_key=False, boot_id=None, booting_since=now)
        return change.log(
            "machine.repinned", "the cloud shows that it has a new OS disk"
        ).unpinned()
    if record.doubts_key:
        return change
    reason = "its host key has changed, and is refused unless the cloud shows a reimage"
    return _reprovisioned(change.set(doubts_key=True), reason, InterruptionSign.HOST_KEY, {})


def _shown(change: Change, machine: Machine) -> Change:
    """The cloud tells what it is doing and since when, but not who asked for it."""
    since, teller = machine.undergoing_since, machine.owner or "the cloud"
    evidence = {"recorded": True, **({"at": timestamp(since)} if since else {})}
    if machine.undergoing is CloudEventKind.REIMAGED:
        reason = f"{teller} shows a reimage"
        return change.log("machine.reprovisioned", reason, code="reimaged", evidence=evidence)
    reason = f"{teller} shows a reboot"
    return change.log("machine.rebooted", reason, code="rebooted", evidence=evidence)


def _reprovisioned(
    change: Change, reason: str, sign: InterruptionSign, evidence: dict[str, str]
) -> Change:
    return change.log("machine.reprovisioned", reason, code=sign, evidence=evidence).ask(sign)
