"""Reads just the fields that we use from EC2's long answers, in the form that botocore gives.

botocore's own parser visits every field, which is most of the cost of a large listing.
"""

from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element, ParseError, fromstringlist

from botocore.client import BaseClient
from botocore.model import ListShape, OperationModel, Shape, StructureShape
from botocore.utils import parse_timestamp

# The fields to read from each shape; its other fields are dropped. Other shapes are read whole.
FIELDS = {
    "Reservation": {"Instances"},
    "Instance": {
        "BlockDeviceMappings",
        "ClientToken",
        "InstanceId",
        "InstanceLifecycle",
        "InstanceType",
        "Ipv6Address",
        "LaunchTime",
        "NetworkInterfaces",
        "Operator",
        "Platform",
        "PrivateIpAddress",
        "PublicIpAddress",
        "RootDeviceName",
        "RootDeviceType",
        "SpotInstanceRequestId",
        "State",
        "StateReason",
        "StateTransitionReason",
        "Tags",
    },
    "InstanceNetworkInterface": {"Ipv6Addresses"},
    "EbsInstanceBlockDevice": {"AttachTime", "VolumeId"},
    "SpotInstanceRequest": {
        "AvailabilityZoneGroup",
        "InstanceId",
        "LaunchGroup",
        "SpotInstanceRequestId",
        "State",
        "Status",
        "Type",
        "ValidUntil",
    },
}
_OPERATIONS = ("DescribeInstances", "DescribeInstanceStatus", "DescribeSpotInstanceRequests")
# A page can be 10 MB. Parsed in one piece, it would keep the event loop's thread from running.
_PIECE = 1 << 16

_Read = Callable[[Element], Any]


def install_fast_parser(client: BaseClient) -> None:
    """Have a client parse its three long listings here."""
    for operation in _OPERATIONS:
        client.meta.events.register(f"before-parse.ec2.{operation}", _parse_response)


def _parse_response(
    operation_model: OperationModel,
    response_dict: dict[str, Any],
    customized_response_dict: dict[str, Any],
    **_: Any,
) -> None:
    """Errors, and whatever is not XML, are left for botocore to report."""
    if response_dict["status_code"] != 200 or operation_model.output_shape is None:
        return
    body = response_dict["body"]
    try:
        root = fromstringlist([body[at : at + _PIECE] for at in range(0, len(body), _PIECE)])
    except ParseError:
        return
    namespace = root.tag[: root.tag.find("}") + 1]
    customized_response_dict.update(_reader(operation_model.output_shape, namespace)(root))
    response_dict["body"] = b"<Skimmed/>"


def _reader(shape: Shape, namespace: str) -> _Read:
    if isinstance(shape, ListShape):
        item = _reader(shape.member, namespace)
        return lambda node: [item(child) for child in node]
    if isinstance(shape, StructureShape):
        members = {
            namespace + member.serialization.get("name", key): (key, _reader(member, namespace))
            for key, member in shape.members.items()
            if key in FIELDS.get(shape.name, shape.members)
        }
        return partial(_structure, members)
    return _SCALARS.get(shape.type_name, _text)


def _structure(members: Mapping[str, tuple[str, _Read]], node: Element) -> dict[str, Any]:
    return {member[0]: member[1](child) for child in node if (member := members.get(child.tag))}


def _text(node: Element) -> str:
    return node.text or ""


def _timestamp(node: Element) -> datetime:
    try:
        return datetime.fromisoformat(_text(node))
    except ValueError:
        return parse_timestamp(_text(node))


_SCALARS: Mapping[str, _Read] = {
    "boolean": lambda node: node.text == "true",
    "integer": lambda node: int(_text(node)),
    "timestamp": _timestamp,
}
