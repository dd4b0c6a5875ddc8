"""EC2's XML, written from boto3's view of it by the service's own model."""

from functools import cache
from pathlib import Path
from xml.sax.saxutils import escape

import botocore.session

from tests.clouds.replay import Reply

LISTINGS = ("DescribeInstances", "DescribeInstanceStatus", "DescribeSpotInstanceRequests")


def sample(operation):
    """Written by hand, with the namespace, spaces and empty elements that `xml` leaves out."""
    return (Path(__file__).with_name("samples") / f"{operation}.xml").read_text()


@cache
def _model():
    return botocore.session.get_session().get_service_model("ec2")


def xml(operation, answer):
    shape = _model().operation_model(operation).output_shape
    return f"<{operation}Response>{_write(shape, answer)}</{operation}Response>"


def _write(shape, value):
    if shape.type_name == "list":
        return "".join(f"<item>{_write(shape.member, item)}</item>" for item in value)
    if shape.type_name != "structure":
        return str(value).lower() if isinstance(value, bool) else escape(str(value))
    parts = []
    for key, member in shape.members.items():
        if key in value:
            tag = member.serialization.get("name", key)
            parts.append(f"<{tag}>{_write(member, value[key])}</{tag}>")
    return "".join(parts)


def instance(state="running", reason=None, tags=None, **fields):
    return {
        "InstanceId": "i-1",
        "State": {"Name": state},
        "RootDeviceType": "ebs",
        "StateReason": {"Code": reason} if reason else {},
        "Tags": [{"Key": key, "Value": value} for key, value in (tags or {}).items()],
        **fields,
    }


def spot(*arguments, **fields):
    return instance(*arguments, InstanceLifecycle="spot", SpotInstanceRequestId="sir-1", **fields)


def request(status="fulfilled", **fields):
    usual = {"SpotInstanceRequestId": "sir-1", "Type": "persistent", "State": "active"}
    return usual | {"Status": {"Code": status}} | fields


def instances(*found, **fields):
    return xml("DescribeInstances", {"Reservations": [{"Instances": found}], **fields})


def requests(*found):
    return xml("DescribeSpotInstanceRequests", {"SpotInstanceRequests": found})


def error_reply(status, code, message="No."):
    error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Reply(f"<Response><Errors>{error}</Errors></Response>", status)
