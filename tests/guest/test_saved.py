import csv
import gzip
import time
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetwatch.guest.saved import BLOCK, NotText
from fleetwatch.model.health import worst_verdict
from tests.support.smi import card, inspected, text, text_card, xml

COLUMNS = ("ecc.errors.uncorrected.volatile.total", "ecc.errors.uncorrected.aggregate.total")
HEADER = f"index, {', '.join(COLUMNS)}\n"
XID = "[ 900.000000] NVRM: Xid (PCI:0000:19:00): 79, GPU has fallen off the bus.\n"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
QUIET = "[ 901.000000] eth0: link up\n"
SLICE = """    MIG Device
        ECC Errors
            Volatile
                SRAM Uncorrectable : 1"""
SAMPLES = [
    (xml(card()), "healthy"),
    (xml(card(), card(volatile=1)), "move"),
    (text(text_card()), "healthy"),
    (text(text_card(lifetime=2, remapped=2)), "warn"),
    (text(text_card(), text_card("00000000:1A:00.0", volatile=1)), "move"),
    (text(text_card(volatile="N/A", extra=SLICE)), "move"),
    (HEADER + "0, 0, 0\n", "healthy"),
    (HEADER + "0, 0, 0\n1, 3, 11\n", "move"),
    ("Failed to initialize NVML: Driver/library version mismatch\n", "reboot"),
    (QUIET, "healthy"),
    (XID, "move"),
    ("epoch 3 step 100 loss 0.25\n", "healthy"),
    (ECC, "move"),
]
WAYS_TO_SAVE = {
    "as it is": lambda text: text,
    "truncated while written": lambda text: "\0" * 5000 + text,
    "no final newline": str.rstrip,
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "unmarked utf-16": lambda text: text.encode("utf-16-be"),
    "coloured": lambda text: "".join(f"\x1b[32m{line}\x1b[0m\n" for line in text.splitlines()),
    "indented": lambda text: "".join(f"    {line}\n" for line in text.splitlines()),
    "quoted": lambda text: "".join(f"> {line}\n" for line in text.splitlines()),
    "pasted": lambda text: f"```console\nme@vm:~$ sudo look\n{text}\nme@vm:~$ \n```\n",
}


def verdict(content, columns=()):
    return worst_verdict(inspected(content, columns))


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_the_verdict_survives_saving_and_pasting(way):
    assert [verdict(WAYS_TO_SAVE[way](sample)) for sample, _ in SAMPLES] == [v for _, v in SAMPLES]


@pytest.mark.parametrize("way", ["as it is", "powershell", "indented", "pasted"])
def test_every_capture_gets_its_verdict(captures, way):
    with (captures / "gpu/INDEX.tsv").open() as index:
        for row in csv.DictReader(index, delimiter="\t"):
            content = WAYS_TO_SAVE[way]((captures / "gpu" / row["file"]).read_text())
            assert verdict(content) in row["verdict"].split("|"), row["file"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (HEADER.replace(", ", ";") + "0;0,0;0\n;;\n", "healthy"),
        ("My GPUs,,\n" + HEADER + '0,"1,234",0\n', "move"),
        (HEADER + "0, 0, 0\n" + HEADER + "0, 0, 0\n", "healthy"),
        (HEADER + "0, 0, 0\n1, 0", "unknown"),
        (HEADER + "0, 0, \n", "unknown"),
        (HEADER + "0, [N/A], [N/A]\n", "unknown"),
        (HEADER + "0, [GPU is lost], [GPU is lost]\n", "move"),
        (HEADER, "unknown"),
        (HEADER + "0, 0, 0\nindex, temperature.gpu, memory.used\n0, 41, 9\n", "unknown"),
        (f"count, {COLUMNS[0]}\n2, 0\n", "unknown"),
        ("name, temperature.gpu\nA10, 40\n", "unknown"),
        ("gpu_bus_id, remapped_rows.pending\n0000:19:00.0, 1\n", "reboot"),
    ],
)
def test_what_a_csv_means(content, expected):
    assert verdict(content) == expected


def test_a_csv_with_no_header_needs_its_columns():
    assert "--columns" in inspected("0, 0\n3, 11\n")[0].message
    assert verdict("0, 0\n3, 11\n", COLUMNS) == "move"
    assert verdict("0, 0\n", COLUMNS) == "healthy"
    assert verdict("3, 0, 0\n", COLUMNS) == "unknown"


@pytest.mark.parametrize(
    "content",
    ["", "Dear all,\nthe GPU is lost on me. Xid 79?\n", "| NVIDIA-SMI 535.1 |\n", QUIET + XID[:44]],
)
def test_anything_else_is_unknown(content):
    assert [finding.code for finding in inspected(content)] == ["file.unreadable"]


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(b"a", mtime=0),
        bytes(range(256)) + ECC.encode(),
        *(start + Random(0).randbytes(9000) for start in (b"ab", b"a\0", b"\0\0\0a", b"\0" * 99)),
    ],
    ids=["gzip", "every byte", "noise", "begins like utf-16", "begins like utf-32", "after a hole"],
)
def test_a_binary_file_is_refused(content):
    with pytest.raises(NotText):
        inspected(content)


@pytest.mark.parametrize(
    "boundary",
    ["-- Boot 0a1b --\n", "Mar 04 09:12:44 vm kernel: Linux version 6.8\n", "[ 2.000000] usb\n"],
)
def test_only_the_last_boot_is_judged(boundary):
    (finding,) = inspected(XID + ECC + boundary + QUIET)
    assert (finding.verdict, finding.evidence) == ("healthy", {"codes": ["job.ecc", "xid.79"]})
    assert verdict(QUIET + boundary + XID) == "move"


@pytest.mark.parametrize("filler", [QUIET, "#"])
def test_a_fault_is_found_across_the_edge_of_a_late_block(filler):
    before = filler * ((4 * BLOCK - 40) // len(filler))
    assert verdict(before + ECC.rstrip() + filler * 9) == "move"


@pytest.mark.parametrize("cards", [1, 2])
def test_a_text_report_cut_anywhere_is_unknown(cards):
    # Cut before its repair, this card must not be blamed for its old errors either.
    whole = text(*(text_card(f"0000:0{n}:00.0", lifetime=2, remapped=2) for n in range(cards)))
    assert {verdict(whole[:length]) for length in range(len(whole) - 1)} == {"unknown"}


def test_an_entity_bomb_is_not_expanded():
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    bomb = f'<!DOCTYPE a [<!ENTITY e0 "0">{entities}]>' + xml(card(volatile="&e12;"))
    assert verdict(bomb) == "unknown"


@given(st.sampled_from(SAMPLES), st.text() | st.just("\x1b]0;x\x9b\u202e"), st.integers(0, 900))
def test_noise_gives_printable_findings(sample, noise, at):
    try:
        found = inspected(sample[0][:at] + noise + sample[0][at:])
    except NotText:
        return
    assert all(
        (finding.message + finding.evidence.get("line", "")).isprintable() for finding in found
    )


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        ("", " "),
        ("", "\x1b]"),
        ("", "NVRM: Xid ("),
        ("", "step 1 " * 50 + "\n"),
        ("", "'_ERROR_ECC_UNCORRECTABLE"),
        ("<nvidia_smi_log>", "<process_name>"),
        ("<nvidia_smi_log><gpu>", "<a>"),
        ("Attached GPUs : 1\nGPU 0000:19:00.0\n", " " * 50 + "Pending : No\n"),
        ("", "ecc.a,"),
        (HEADER, '"1,111'),
    ],
)
def test_two_hostile_megabytes_take_linear_time(start, unit):
    began = time.process_time()
    inspected(start + unit * (2_000_000 // len(unit)))
    assert time.process_time() - began < 10
