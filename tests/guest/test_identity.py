from dataclasses import replace

import pytest

from fleetwatch.model.machine import Machine, Power

VM_ID, SWAPPED = "0a1b2c3d-4e5f-6a7b-8c9d-0e1f2a3b4c5d", "3d2c1b0a-5f4e-7b6a-8c9d-0e1f2a3b4c5d"
OTHER_VM = "99999999-4e5f-6a7b-8c9d-999999999999"
INSTANCE, OTHER_INSTANCE = "i-0123456789abcdef0", "i-0fedcba9876543210"
TAG, COPY = "sys/class/dmi/id/board_asset_tag", "run/cloud-init/.instance-id"
DATA = "run/cloud-init/instance-data.json"


def codes_with(guest, cloud, files, **keys):
    machine = Machine(INSTANCE if cloud == "ec2" else VM_ID, "a", cloud, "a", Power.RUNNING)
    guest.record = replace(guest.record, machine=machine)
    for name, content in files.items():
        guest.write(name, f"{content}\n")
    return guest.codes(**keys)


@pytest.mark.parametrize(
    ("cloud", "files"),
    [
        ("ec2", {}),
        ("ec2", {TAG: INSTANCE, COPY: OTHER_INSTANCE}),
        ("ec2", {TAG: "Not Specified", COPY: "iid-datasource-none"}),
        ("ec2", {COPY: OTHER_INSTANCE, "var/lib/cloud/instance/manual-clean": ""}),
        ("azure", {COPY: VM_ID}),
        ("azure", {COPY: SWAPPED.upper()}),
        ("azure", {"var/lib/cloud/data/instance-id": OTHER_VM}),
        ("azure", {COPY: OTHER_VM, "run/cloud-init/cloud-id": "nocloud"}),
        ("azure", {COPY: OTHER_VM, DATA: f'{{"vmId": "{VM_ID}"}}'}),
        ("static", {TAG: OTHER_INSTANCE}),
    ],
)
def test_an_id_that_agrees_or_is_in_doubt_passes(guest, cloud, files):
    assert codes_with(guest, cloud, files) == []


@pytest.mark.parametrize(
    ("cloud", "files"),
    [
        ("ec2", {TAG: OTHER_INSTANCE, COPY: INSTANCE}),
        ("ec2", {COPY: OTHER_INSTANCE}),
        ("azure", {COPY: OTHER_VM}),
        ("azure", {COPY: OTHER_VM, DATA: f'{{"vmId": "{OTHER_VM}"}}'}),
    ],
)
def test_nothing_is_run_on_a_machine_with_another_id(guest, cloud, files):
    check = [{"name": "mine", "command": 'touch "$HOME/ran"'}]
    assert codes_with(guest, cloud, files, check=check) == ["ssh.wrong_machine"]
    assert not (guest.root / "ran").exists()
