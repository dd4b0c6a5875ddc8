import pytest

from fleetwatch.model.hostfile import HostfileEntry, HostfileFormat, host_of, in_order, render
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord


def record(name, address="10.0.0.1", gpus=0):
    machine = Machine(name, name, "ec2", name, Power.RUNNING, private_address=address)
    return MachineRecord("train", machine, most_gpus=gpus)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HostfileFormat.PLAIN, "a\nb\n"),
        (HostfileFormat.OPENMPI, "a slots=8\nb\n"),
        (HostfileFormat.MPICH, "a:8\nb\n"),
        (HostfileFormat.MSMPI, "a 8\nb\n"),
        (HostfileFormat.DEEPSPEED, "a slots=8\nb slots=1\n"),
        (HostfileFormat.ANSIBLE, "[_2_gpu]\na ansible_user=me ansible_port=2222\nb\n"),
    ],
)
def test_each_launcher_gets_its_own_words(form, text):
    assert render([HostfileEntry("a", 8, "me", 2222), HostfileEntry("b")], form, "2-gpu") == text


def test_ansible_tells_apart_machines_behind_one_address():
    assert render(
        [HostfileEntry("a", port=1), HostfileEntry("a", port=2)], HostfileFormat.ANSIBLE
    ).splitlines()[1:] == [
        "host0 ansible_host=a ansible_port=1",
        "host1 ansible_host=a ansible_port=2",
    ]


def test_slots_are_the_gpus_seen_unless_given():
    assert host_of(record("n", gpus=8)) == HostfileEntry("10.0.0.1", 8)
    assert host_of(record("n", gpus=8), slots=2) == HostfileEntry("10.0.0.1", 2)
    assert host_of(record("n")) == HostfileEntry("10.0.0.1", None)
    assert host_of(record("n", address=None)) is None


def test_machines_are_in_the_order_that_people_count():
    names = ["7", "head", "n2", "n10", "n10-b"]
    assert [each.machine.name for each in in_order(map(record, reversed(names)))] == names
