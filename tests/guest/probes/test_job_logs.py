import os
import shutil

import pytest
from pydantic import ValidationError

from tests.guest.probes.guest import ECC, fleet

FOUND = ["job.ecc"]
JOURNAL = r"""
case "$*" in
-k*) ;;
*--system*) cat system ;;
*--show-cursor) [ -s unit ] && tail -n 1 unit && echo "-- cursor: i=$(grep -c '' unit)" ;;
*--after-cursor=*) for last; do :; done; tail -n "+$((${last##*=} + 1))" unit ;;
*) cat unit ;;
esac
"""


@pytest.fixture
def log(guest):
    """It is being followed, and held an error before we came."""
    guest.keys = {"logs": ["~/my logs/*.log"]}
    guest.append("my logs/job.log", f"started\n{ECC}")
    assert guest.codes() == []
    return guest.root / "my logs/job.log"


def write(path, text):
    with path.open("a") as file:
        file.write(text)


def test_a_new_line_counts_once_and_only_when_it_is_whole(guest, log):
    write(log, ECC[:40])
    assert guest.codes() == []
    write(log, ECC[40:])
    assert guest.codes() == FOUND
    assert guest.probe() == guest.probe()
    assert guest.codes() == []


def test_every_error_is_counted_though_few_lines_are_sent(guest, log):
    write(log, ECC * 500 + "".join(f"job {'x' * n}: {ECC}" for n in range(40)))
    write(log, "    raise CUDA out of memory\n" * 3 + "CUDA out of memory\n" * 2)
    counts = {symptom.code: symptom.evidence["count"] for symptom in guest.probe().logged}
    assert counts == {"job.ecc": 540, "job.out_of_memory": 2}
    assert guest.output.count("ECC error") == 12


def test_lines_written_late_in_the_last_boot_never_count(guest, log):
    write(log, ECC)
    write(log.with_name("other.log"), ECC)
    guest.boot()
    assert guest.codes() == guest.codes() == []
    write(log, ECC)
    assert guest.codes() == FOUND


@pytest.mark.parametrize("name", ["job.log.1", "job.1.log"])
@pytest.mark.parametrize("rotate", [os.rename, shutil.copy])
@pytest.mark.parametrize(("before", "after"), [("", ""), (ECC, ""), ("", ECC)])
def test_rotation_loses_no_new_line_and_revives_no_old_one(guest, log, name, rotate, before, after):
    write(log, before)
    rotate(log, log.with_name(name))
    log.write_text(f"rotated\n{after}" + "step\n" * 50)
    assert (guest.codes(), guest.codes()) == (FOUND if before or after else [], [])


@pytest.mark.parametrize("bring", [os.rename, shutil.copy2])
def test_an_old_file_that_newly_matches_never_counts(guest, log, bring):
    old = guest.write("archive", f"last week\n{ECC}")
    os.utime(old, (1e9, 1e9))
    bring(old, log.with_name("old.log"))
    assert guest.codes() == []
    write(log.with_name("old.log"), "resumed\n")
    assert guest.codes() == []


def test_a_flood_of_one_error_does_not_hide_another(guest, log):
    write(log, "".join(f"CUDA out of memory in {n:x}\r" for n in range(20_000)) + "x" * 9000 + ECC)
    assert sorted(guest.codes()) == ["job.ecc", "job.out_of_memory"]


def test_a_pattern_brings_its_verdict(guest, log):
    write(log, "it's NaN at step 7\n")
    pattern = {"name": "nan", "match": "it's NaN at step [[:digit:]]+$", "verdict": "reboot"}
    (symptom,) = guest.probe(pattern=[pattern, {"name": "no", "match": "-x"}]).logged
    assert (symptom.code, symptom.verdict) == ("pattern.nan", "reboot")


@pytest.mark.parametrize("match", ["", "a|", "(", r"\d+", "(?i)nan"])
def test_a_pattern_that_grep_would_misread_is_refused(match):
    with pytest.raises(ValidationError):
        fleet(pattern=[{"name": "p", "match": match}])


def test_paths_from_the_config_are_never_run(guest):
    odd = "$(touch ran) `touch ran`; '\" [a b]*"
    guest.probe(logs=[odd], heartbeat=odd, mounts=[f"/{odd}"])
    assert guest.output.endswith("over\n")
    assert not (guest.root / "ran").exists()


def test_a_unit_is_followed_from_first_sight_and_then_from_each_boot(guest):
    guest.keys = {"log_units": ["worker"]}
    guest.install("journalctl", JOURNAL)
    assert guest.codes() == ["joblog.unreadable"]
    guest.write("system", "Started.\n")
    guest.write("unit", ECC)
    assert guest.codes() == []
    guest.append("unit", ECC)
    assert (guest.codes(), guest.codes()) == (FOUND, [])
    guest.boot()
    guest.write("unit", ECC)
    assert guest.codes() == FOUND


def test_a_new_log_is_read_from_its_start(guest, log):
    write(log.with_name("second.log"), f"job 2\n{ECC}")
    assert (guest.codes(), guest.codes()) == (FOUND, [])
