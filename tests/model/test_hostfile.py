import subprocess

import pytest

from fleetwatch.model.hostfile import (
    HostfileEntry,
    HostfileFormat,
    Placeholders,
    host_of,
    in_order,
    named_in,
    private_address,
    render,
)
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
    assert [ordered.machine.name for ordered in in_order(map(record, reversed(names)))] == names


VALUES = Placeholders("10.0.0.4", rank=3, size=16, generation=2, hostfile="/run/hosts")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("run -n {size} -e {head}:29400 -i j{generation}", "run -n 16 -e 10.0.0.4:29400 -i j2"),
        ("cat {hostfile} '{rank}' \"{rank}{size}\"", "cat /run/hosts '3' \"316\""),
        (
            """echo '{"n":{size}}' ${N:-{size}} {1..{size}}""",
            """echo '{"n":16}' ${N:-16} {1..16}""",
        ),
    ],
)
def test_placeholders_are_filled_in(typed, meant):
    assert VALUES.expand(typed) == meant


@pytest.mark.parametrize(
    "command",
    [
        "echo ${size} ${rank:-0} \\${size} {a,b} {head,tail} {1..3} \\{size} {SIZE} { size }",
        "find . -exec rm {} +",
        "awk '{size += $1} END {print size}'",
        "docker inspect --format '{{size}}'",
    ],
)
def test_other_braces_are_left_alone(command):
    assert (VALUES.expand(command), named_in(command)) == (command, set())


@pytest.mark.parametrize(
    "word", ["{hostfile}", "'{hostfile}'", '"{hostfile}"', "\\'{hostfile}", "'\\'{hostfile}"]
)
def test_an_awkward_path_stays_one_word_inside_any_quotes(word):
    path = '/home/o\'neil $(echo x) "*"/hosts'
    values = Placeholders("h", 0, 1, hostfile=path)
    command = values.expand(f"printf '<%s>' {word}")
    printed = subprocess.check_output(["/bin/sh", "-c", command], env=values.variables, text=True)
    assert printed.endswith(f"{path}>")
    assert printed.count("<") == 1


def test_the_variables_hold_the_same_values():
    assert VALUES.variables == {
        "FLEETWATCH_HEAD": "10.0.0.4",
        "FLEETWATCH_RANK": "3",
        "FLEETWATCH_SIZE": "16",
        "FLEETWATCH_GENERATION": "2",
        "FLEETWATCH_HOSTFILE": "/run/hosts",
    }


@pytest.mark.parametrize("head", ["", "a;b", "$(id)", "-oX", "a b", "a\n"])
def test_a_head_must_be_an_address(head):
    with pytest.raises(ValueError, match="is not an address"):
        Placeholders(head, 0, 1)


@pytest.mark.parametrize(
    ("given", "bare"),
    [
        ("10.0.0.4", "10.0.0.4"),
        ("me@gpu1:2222", "gpu1"),
        ("me@[fd00::1]:22", "fd00::1"),
        ("me@fd00::1", "fd00::1"),
        ("::1", "::1"),
        ("10.0.0.4\nother", None),
        ("`id`", None),
        (None, None),
    ],
)
def test_the_private_address_is_bare(given, bare):
    machine = Machine("id", "name", "static", "ref", Power.RUNNING, private_address=given)
    assert private_address(machine) == bare
