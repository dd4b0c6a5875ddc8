"""Status checks and scheduled events as the query API writes them."""

import time

from fleetwatch.lab.ec2.bodies import Fields, state, timestamp
from fleetwatch.lab.ec2.records import Check, Event, Record
from fleetwatch.lab.vm import Power, Vm


def instance_status(vm: Vm, record: Record, lag: float) -> Fields:
    """For `lag` seconds after a start, it still shows the checks that failed before."""
    age = time.time() - vm.launched_at
    failing = {
        check: timestamp(since)
        for check, since in record.impaired_since.items()
        if since >= vm.launched_at or age < lag
    }

    def reachability(check: Check) -> Fields:
        if vm.power is not Power.RUNNING:
            return {"status": "not-applicable"}
        summary, result = "ok", "passed"
        if check in failing:
            summary, result = "impaired", "failed"
        elif not vm.answers_ssh and time.time() < record.booted_at:
            summary = result = "initializing"
        detail = {"name": "reachability", "status": result, "impairedSince": failing.get(check)}
        return {"status": summary, "details": [detail]}

    def optional(check: Check) -> Fields | None:
        return {"status": "impaired", "impairedSince": failing[check]} if check in failing else None

    return {
        "instanceId": vm.id,
        "availabilityZone": f"{vm.region}a",
        "instanceState": state(vm),
        "systemStatus": reachability("system"),
        "instanceStatus": reachability("instance"),
        "attachedEbsStatus": reachability("ebs"),
        "applicationStatus": optional("application"),
        "performanceStatus": optional("performance"),
        "eventsSet": [_event(vm, each) for each in record.events] or None,
    }


def _event(vm: Vm, event: Event) -> Fields:
    outcome = event.outcome or ("" if vm.host is event.host else "Completed")
    text = "Scheduled reboot" if "reboot" in event.code else "Running on degraded hardware"
    return {
        "instanceEventId": event.id,
        "code": event.code,
        "description": f"[{outcome}] {text}" if outcome else text,
        "notBefore": timestamp(event.not_before),
    }
