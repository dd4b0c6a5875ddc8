"""What people paste into `inspect`: nvidia-smi's table, several outputs at once, collected logs."""

import itertools
import json

import pytest

from tests.guest.test_saved import ECC, HEADER, QUIET, verdict
from tests.support.smi import card, inspected, text, text_card, xml

XID = "NVRM: Xid (PCI:0000:19:00): 79, GPU has fallen off the bus."
BORDER = "+-------------------------------+----------------------+----------------------+\n"


def table(ecc="0", fan="N/A", name="Tesla T4            On ", bus="00000000:00:1B.0 Off"):
    return f"""{BORDER}\
| NVIDIA-SMI 470.256.02   Driver Version: 470.256.02   CUDA Version: 11.4     |
| GPU  Name        Persistence-M| Bus-Id        Disp.A | Volatile Uncorr. ECC |
|===============================+======================+======================|
|   0  {name}  | {bus} | {ecc:>20} |
| {fan}   37C    P0    28W /  70W |      3MiB / 15109MiB |      0%      Default |
{BORDER}
{BORDER}| Processes:                                                                  |
|    0   N/A  N/A      1234      C   python ERR!                       100MiB |
{BORDER}"""


def with_mig(ecc):
    return f"""{table("On")}| MIG devices:                                                 |
{BORDER}|  0    1   0   0  |     13MiB / 20096MiB | 42      0 |  3   0    2    0    0 |
{BORDER}|  0    2   0   1  |     13MiB / 20096MiB | 42 {ecc:>6} |  3   0    2    0    0 |
{BORDER}"""


def prefixed(prefix, content):
    return "".join(f"{prefix}{line}\n" for line in content.splitlines())


def codes(content):
    return {finding.code for finding in inspected(content)}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (table(), []),
        (table("2"), ["ecc.uncorrectable"]),
        (table("2", bus="0000:05:00.0     Off"), ["ecc.uncorrectable"]),
        (table("Off"), ["ecc.off"]),
        (table("N/A"), ["smi.no_counters"]),
        (table("ERR!", "ERR!", "ERR!                ERR!"), ["ecc.unreadable"]),
        (table(fan="ERR!"), ["smi.field_error"]),
        (table().partition("| N/A")[0], ["smi.incomplete"]),
        (table().partition("|   0")[0] + QUIET, ["file.unreadable"]),
        (table().partition("=|\n")[2], ["smi.incomplete"]),
        (prefixed("gpu-1: ", table("2")), ["ecc.uncorrectable"]),
        (prefixed("[   12.000000] cloud-init[4]: ", table("2")), ["ecc.uncorrectable"]),
        (table("2*"), ["ecc.uncorrectable"]),
        (table("On"), ["smi.no_counters"]),
        (with_mig("0"), []),
        (with_mig("2"), ["ecc.uncorrectable"]),
        (with_mig("ERR!"), ["ecc.unreadable"]),
        (table() + table("2").replace("\n", " "), ["smi.incomplete"]),
        (table() + table("2", name="Tesla T4            ?? "), ["smi.incomplete"]),
        (table() + "Unable to determine the device handle for GPU1: GPU is lost\n", ["gpu.lost"]),
    ],
    ids=range(20),
)
def test_what_the_default_table_means(content, expected):
    assert codes(content) == set(expected)


PARTS = {
    "table": (table(), table("2")),
    "xml": (xml(card()) + "\n", xml(card(volatile=1)) + "\n"),
    "text": (text(text_card()), text(text_card(volatile=1))),
    "csv": (HEADER + "0, 0, 0\n", HEADER + "0, 1, 1\n"),
    "kernel": (QUIET * 60, QUIET * 60 + f"[ 902.000000] {XID}\n"),
    "job": ("epoch 3 step 100 loss 0.25\n", ECC),
}


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(PARTS, 2)))
def test_no_part_of_a_paste_hides_another(first, second):
    verdicts = [verdict(f"$ a\n{a}$ b\n{b}") for a in PARTS[first] for b in PARTS[second]]
    assert verdicts == ["healthy", "move", "move", "move"]


FABRIC = "    Fabric\n        State : {}\n".format
BANNER = "[    0.000000] Linux version 6.8.0\n"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (QUIET * 30 + "        DRAM Uncorrectable     : 4\n", "smi.incomplete"),
        (QUIET * 30 + prefixed("gpu-1: ", text(text_card(volatile=1))), "smi.incomplete"),
        (QUIET + "gpu-1: Unable to determine the device handle for GPU1: GPU is lost", "gpu.lost"),
        (f"{table()}last week we saw {XID}\n", "kernel.quoted"),
        (f"{QUIET}{'x' * 5000} {XID}\n", "kernel.quoted"),
        (f"{ECC}$ dmesg\n{BANNER}{QUIET}", "job.ecc"),
        (f"[ 900.000000] {XID}\n$ dmesg | grep nvidia\n[ 5.000000] nvidia: loading\n", "xid.79"),
        (f"[ 900.000000] {XID}\n{table()}[ 5.000000] usb\n", "file.earlier_boots"),
    ],
    ids=range(8),
)
def test_a_clean_part_does_not_hide_an_odd_one(content, expected):
    assert codes(content) == {expected}


def test_a_saved_report_in_which_no_gpu_has_joined_the_fabric_needs_a_reboot():
    waiting = text_card(extra=FABRIC("In Progress"))
    joined = text_card("00000000:1A:00.0", extra=FABRIC("Completed"))
    assert (verdict(text(waiting)), verdict(text(waiting, joined))) == ("reboot", "warn")


def test_a_report_after_a_long_log_is_not_dropped_in_silence():
    assert codes("#\n".ljust(9999, "#") * 500 + "\n" + QUIET * 30 + table("2")) == {
        "smi.incomplete"
    }


OLD_ERRORS = "pci.bus_id, ecc.errors.uncorrected.aggregate.total{}\n0000:19:00.0, 2{}\n".format
ECC_ONLY = (
    text(text_card(lifetime=2)).partition("    Remapped Rows")[0].replace("Product Name", "X")
)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (OLD_ERRORS("", ""), "ecc.repair_unknown"),
        (OLD_ERRORS(", retired_pages.dbe", ", [N/A]"), "ecc.repair_unknown"),
        (OLD_ERRORS(", retired_pages.dbe", ", 0"), "ecc.unrepaired"),
        (OLD_ERRORS(", remapped_rows.uncorrectable", ", [N/A]"), "ecc.unrepaired"),
        (OLD_ERRORS("", "") + text(text_card(lifetime=2, remapped=2)), "ecc.repaired"),
        (ECC_ONLY, "ecc.repair_unknown"),
        (ECC_ONLY + "    Remapped Rows    : N/A\n", "ecc.unrepaired"),
    ],
    ids=range(7),
)
def test_old_counts_move_only_if_the_query_asked_for_repairs(content, expected):
    assert codes(content) == {expected}


COLLECTORS = [
    "192.0.2.10: kern: warning: [2026-05-02T08:15:11.40213002Z]: {}".format,
    "kern:    info: [2026-05-02T08:15:11.402118735Z]: {}".format,
    "gpu-7: [  900.000000] {}".format,
    "412:[Mon Feb  2 14:20:31 2026] {}".format,
    "[pod/debug-x1/shell] 2026-05-02T08:15:11.4Z [  900.000000] {}".format,
    "2026-05-02T08:15:11.4Z stdout F Mar  4 09:12:44 vm-1 kernel: [  900.000000] {}".format,
    "<4>1 2026-05-02T08:15:11Z vm-1 kernel - - - {}".format,
    "<4>Mar  4 09:12:44 vm-1 kernel: {}".format,
    "Mar  4 09:12:44 vm-1 fluent-bit[88]: [  900.000000] {}".format,
    "Mar  4 09:12:44 vm-1 node-problem-detector[88]: [  900.000000] {}".format,
    "W 2026-05-02T08:15:11Z zone a: [  900.000000] {}".format,
    lambda line: json.dumps({"labels": "x" * 5000, "_raw": f"[  900.000000] {line}"}),
    lambda line: json.dumps({"line": json.dumps({"_TRANSPORT": "kernel", "MESSAGE": line})}),
    '1777709711402,"Mar  4 09:12:44 vm-1 kernel: {}"'.format,
    lambda line: json.dumps({"_TRANSPORT": "kernel", "MESSAGE": line}),
    lambda line: json.dumps({"jsonPayload": {"message": f"[  900.000000] {line}"}}),
]
UNMARKED = [
    '2026-05-02 08:15:11.402\t{{job="kmsg", host="vm-1"}}\t{}'.format,
    'ts=2026-05-02T08:15:11Z level=warn msg="{}"'.format,
    "gpu-7 | WARNING | {}".format,
    "textPayload: '{}'".format,
    '[0] kmsg: [1777709711.4, {{"priority"=>4, "msg"=>"{}"}}]'.format,
]
QUOTATIONS = [
    "Mar  4 09:12:44 vm-1 python[7]: [  900.000000] {}".format,
    "gpu-7: [  900.000000] audit: comm={}".format,
    "last week we saw {}".format,
    "it is in there: {}".format,
    'PATTERN = "{}"'.format,
    lambda line: json.dumps({"_TRANSPORT": "stdout", "MESSAGE": line}),
]


@pytest.mark.parametrize("collect", COLLECTORS + UNMARKED)
def test_a_collectors_prefix_hides_no_fault(collect):
    assert codes(collect(XID) + "\n") == {"xid.79"}
    assert codes(collect("EXT4-fs (md0): Remounting filesystem read-only") + "\n") == {
        "kernel.file_system_down"
    }


@pytest.mark.parametrize("collect", COLLECTORS)
def test_a_collected_log_with_no_fault_is_healthy(collect):
    assert codes(collect("eth0: link up") + "\n") == set()


@pytest.mark.parametrize("quote", QUOTATIONS)
def test_a_quotation_only_warns(quote):
    assert codes(f"{QUIET}{quote(XID)}\n") == {"kernel.quoted"}


def test_another_machines_uptime_is_not_a_new_boot():
    log = f"gpu-1: [ 900.000000] {XID}\ngpu-{{}}: [ 2.000000] usb\n".format
    assert (verdict(log(2)), verdict(log(1))) == ("move", "healthy")
