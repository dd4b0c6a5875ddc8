import pytest

from fleetwatch.clouds.ec2.machines import parse_instances

GLOBAL, LOCAL = "2600:1f18::5", "fd00::5"


@pytest.mark.parametrize(
    ("fields", "addresses"),
    [
        ({"Ipv6Address": GLOBAL}, (GLOBAL, GLOBAL)),
        ({"NetworkInterfaces": [{}, {"Ipv6Addresses": [{"Ipv6Address": LOCAL}]}]}, (LOCAL, None)),
        ({"Ipv6Address": GLOBAL, "PrivateIpAddress": "10.0.0.5"}, ("10.0.0.5", None)),
        ({"Ipv6Address": "$(reboot)"}, (None, None)),
        ({}, (None, None)),
    ],
)
def test_ipv6_is_used_only_where_there_is_no_ipv4(fields, addresses):
    instance = {"InstanceId": "i-1", "State": {"Name": "running"}, **fields}
    machine = parse_instances({"Reservations": [{"Instances": [instance]}]}, "r")["i-1"].outline
    assert (machine.private_address, machine.public_address) == addresses
