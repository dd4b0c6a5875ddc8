"""Each parser on our own samples. The same cards are written in each of nvidia-smi's formats."""

import io
from dataclasses import replace

import pytest

from fleetwatch.guest import saved
from fleetwatch.model.health import EccCounts, Gpu
from tests.support.samples import sample

WORKING = Gpu(
    0,
    "Sample 80GB",
    "GPU-aaaa",
    "00000000:21:00.0",
    ecc_enabled=True,
    volatile=EccCounts(0, 0, dram_corrected=3, sram_corrected=4),
    lifetime=EccCounts(0, 0, dram_corrected=30, sram_corrected=40),
    has_sram_threshold=True,
    busy=True,
    utilization=61,
    persistent=True,
)
FAILING = Gpu(
    1,
    "Sample 80GB",
    "GPU-bbbb",
    "00000000:22:00.0",
    ecc_enabled=True,
    volatile=EccCounts(5, 3, 0, 0),
    lifetime=EccCounts(50, 30, 0, 0),
    repaired=8,
    repair_pending=True,
    remap_failed=True,
    sram_threshold_exceeded=True,
    has_sram_threshold=True,
    slowdowns=("hardware slowdown",),
    fabric_fault="Insufficient Resources",
    busy=False,  # only a display server holds it
    utilization=None,
    persistent=False,
)
OLD = Gpu(
    0,
    "Sample 16GB",
    "GPU-cccc",
    "0000:05:00.0",
    ecc_enabled=True,
    volatile=EccCounts(2, 1, 6, 0),  # a total is not counted beside its parts
    lifetime=EccCounts(20, 10, 60, 0),
    repaired=7,
    retired_pages=11,
    repair_pending=True,
    busy=False,
    utilization=0,
)


def read(text):
    return saved.read_saved_file(io.BytesIO(text.encode()))


@pytest.mark.parametrize(
    ("name", "gpus"),
    [
        ("two-cards.xml", [WORKING, FAILING]),
        ("two-cards.txt", [WORKING, FAILING]),
        ("two-cards.csv", [replace(gpu, busy=None, persistent=None) for gpu in (WORKING, FAILING)]),
        ("old-layout.xml", [OLD]),
        ("old-layout.txt", [replace(OLD, busy=None)]),
    ],
)
def test_every_field_of_a_report_is_read(name, gpus):
    report = read(sample(name))
    assert list(report.gpus) == gpus
    assert report.symptoms == ()


def test_an_excerpt_gives_its_counts_and_is_called_incomplete():
    whole = sample("old-layout.txt")
    report = read(whole[whole.index("ECC Errors") : whole.index("    Retired Pages")])
    assert report.gpus[0].volatile == OLD.volatile
    assert [symptom.code for symptom in report.symptoms] == ["smi.incomplete"]


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("kernel.log", {"xid.48", "sxid.nonfatal", "kernel.off_the_bus"}),
        ("job.log", {"job.ecc", "job.launch_failed"}),
    ],
)
def test_a_log_gives_its_faults_and_no_more(name, codes):
    assert {symptom.code for symptom in read(sample(name)).logged} == codes


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("[ 9.000000] nvidia-nvswitch0: SXid (PCI:0000:07:00.0): 20034, Fa", "cut off inside"),
        ("dmesg: read kernel buffer failed: Operation not permitted\n", "again with sudo"),
        ("Attached GPUs : 1\nGPU 0000:05:00.0\n    Fan Speed : N/A\n", "has no ECC counters"),
    ],
)
def test_a_file_that_shows_too_little_says_why(text, says):
    report = read(text)
    (symptom,) = (*report.symptoms, *report.logged)
    assert says in symptom.message
