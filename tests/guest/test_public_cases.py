"""Public reports, other monitors' test lines and NVIDIA's catalogue, as `inspect` judges them."""

import csv
import io
import json

import pytest

from fleetwatch.guest.saved import read_saved_file
from fleetwatch.policy.diagnose import diagnose_alone
from fleetwatch.policy.saved import diagnose_saved
from tests.guest.test_saved import WAYS_TO_SAVE, verdict
from tests.support.smi import card, inspected, xml


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


@pytest.fixture
def peer_lines(captures):
    lines = (captures / "peers/kernel-lines.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_every_case_gets_its_verdict(captures, way):
    folder = captures.parent / "cases"
    for row in rows(folder / "INDEX.tsv"):
        content = WAYS_TO_SAVE[way]((folder / row["file"]).read_text())
        assert verdict(content) in row["verdict"].split("|"), row["file"]


@pytest.mark.parametrize("prefix", ["", "[ 900.000000] ", "gpu-7 | 2026-01-05T10:00:00Z "])
def test_a_line_that_a_peer_acts_on_warns_at_least(peer_lines, prefix):
    acted_on = [line for line in peer_lines if line["peer_acts"]]
    assert len(acted_on) > 30
    for line in acted_on:
        log = "".join(f"{prefix}{text}\n" for text in line["text"].splitlines())
        assert verdict(log) in ("warn", "reboot", "move"), line["id"]


def test_the_peers_xids_get_a_remedy_only_where_nvidia_asks_for_one(peer_lines):
    wanted = {"RESET_GPU": True, "RESTART_BM": True}
    wanted |= {"IGNORE": False, "RESTART_APP": False, "XID_154_EVAL": False}
    for line in peer_lines:
        if (action := line.get("nvidia_catalogue")) in wanted:
            assert verdict(line["text"] + "\n").is_fault == wanted[action], line["id"]


def test_every_xid_of_the_catalogue(captures):
    for row in rows(captures.parent / "reference/xids.tsv"):
        found = verdict(f"NVRM: Xid (PCI:0000:19:00): {row['xid']}, pid=1, name=python3\n")
        action = row["immediate_action"]
        needs_remedy = action in ("RESET_GPU", "RESTART_BM", "RESTART_VM")
        assert found != "unknown", row
        assert found.is_fault == (needs_remedy or row["xid"] in ("48", "63", "74")), row


@pytest.mark.parametrize("prefix", ["", "node-7: ", "2026-01-05T10:00:00.1Z stdout F "])
def test_the_long_harmless_boot_log_has_no_finding(captures, prefix):
    lines = (captures / "gpu/kernel/boot-harmless.log").read_text().splitlines(keepends=True)
    findings = inspected("".join(prefix + line for line in lines))
    assert findings == ()


def test_inspect_finds_what_the_daemons_diagnosis_does(captures, peer_lines):
    files = (*captures.glob("gpu/*/*"), *captures.parent.glob("cases/*"))
    contained = xml(card(volatile=1)) + "\nNVRM: Xid (PCI:0000:00:1e): 94, pid=1\n"
    one_drop = "[ 9.000000] mlx5_core 0000:ab:00.0 eth1: Link down\n"
    texts = (contained, one_drop, *(line["text"] for line in peer_lines))
    for content in (*(file.read_bytes() for file in files), *map(str.encode, texts)):
        result = read_saved_file(io.BytesIO(content))
        assert diagnose_saved(result) == diagnose_alone(result)
