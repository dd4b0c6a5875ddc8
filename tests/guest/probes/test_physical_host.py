import os
from dataclasses import replace

import pytest

POOL = "var/lib/hyperv/.kvp_pool_3"


def show(guest, name):
    values = {
        "HostName": "other",
        "PhysicalHostName": name,
        "PhysicalHostNameFullyQualified": "other.example",
    }
    records = (key.ljust(512, "\0") + value.ljust(2048, "\0") for key, value in values.items())
    return guest.write(POOL, "".join(records))


@pytest.fixture(autouse=True)
def on_azure(guest):
    guest.record = replace(guest.record, machine=replace(guest.record.machine, cloud="azure"))


def test_the_name_is_read_once_in_each_boot(guest):
    show(guest, "AMS231021104035")
    assert [guest.probe().physical_host for _ in range(2)] == ["AMS231021104035", None]
    guest.boot()
    show(guest, "AMS2")
    assert guest.probe().physical_host == "AMS2"


@pytest.mark.parametrize("name", ["", "$(reboot)"])
def test_what_is_no_name_gives_no_host_and_no_finding(guest, name):
    show(guest, name)
    result = guest.probe()
    assert (result.physical_host, result.symptoms) == (None, ())


def test_a_store_from_before_this_boot_is_ignored_until_it_is_rewritten(guest):
    os.utime(show(guest, "OLD"), (1, 1))
    guest.write("dev/null", "")
    assert guest.probe().physical_host is None
    show(guest, "NEW")
    assert guest.probe().physical_host == "NEW"
