"""The least that Azure could say, for the cases that nobody has recorded."""

from datetime import UTC, datetime

from tests.clouds.helpers import SUBSCRIPTION
from tests.clouds.replay import Reply


def ref(name, kind="Compute/virtualMachines", group="rg"):
    return f"/subscriptions/{SUBSCRIPTION}/resourceGroups/{group}/providers/Microsoft.{kind}/{name}"


def view(power, provisioning="succeeded"):
    return {
        "statuses": [{"code": f"ProvisioningState/{provisioning}"}, {"code": f"PowerState/{power}"}]
    }


def vm(name="vm", power="running", **properties):
    usual = {"vmId": f"id-{name}", "instanceView": view(power)}
    return {"id": ref(name), "name": name, "properties": usual | properties}


def page(*items, link=None):
    return {"value": items, "nextLink": link}


def error_reply(status, code, message="No.", retry_after=None):
    headers = {"Retry-After": retry_after} if retry_after else {}
    return Reply({"error": {"code": code, "message": message}}, status, headers)


def log_entry(at, operation, status, call=None, name="vm"):
    return {
        "resourceId": ref(name).upper(),
        "operationName": {"value": f"Microsoft.Compute/virtualMachines/{operation}/action"},
        "status": {"value": status},
        "eventTimestamp": datetime.fromtimestamp(at, UTC).isoformat(),
        "correlationId": call or operation,
        "caller": "ada@example.com",
    }


def serve(replay, *vms):
    replay.on("virtualMachines", page(*vms))
    replay.on("statusOnly", page(*vms))
    for name in ("values", "virtualMachineScaleSets", "availabilityStatuses"):
        replay.on(name, page())
    for model in vms:
        replay.on(model["name"], model)


def whole_subscription(watched):
    """The same fleet's settings, with no resource group."""
    return watched.fleet.model_copy(update={"resource_group": (), "all": True})
