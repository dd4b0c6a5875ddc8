"""An nvidia-smi that outlasts the probe. The guest's uptime stands in for the minutes."""

import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleetwatch.guest.prober import ParseCache
from fleetwatch.guest.probes import gpus
from tests.guest.probes.guest import RECORD, REPORT, codes
from tests.support.processes import processes_with
from tests.support.waiting import until

HUNG = ["smi.timeout", "smi.hung"]


@pytest.fixture
def guest(guest):
    """Its nvidia-smi waits for `release`."""
    guest.keys = {"ssh": {"probe_timeout": "3s"}}
    guest.install("nvidia-smi", f"[ $1 = -q ] || exit; echo >>calls; {guest.hang}; echo '{REPORT}'")
    return guest


def probe(guest, at=None):
    """From a process that knows nothing of the earlier ones."""
    guest.record, guest.parse_cache = RECORD, ParseCache()
    if at:
        guest.set_uptime(at)
    return guest.probe()


def set_limit(monkeypatch, seconds):
    """The kill goes by the real clock."""
    monkeypatch.setattr(gpus, "HUNG_AFTER", seconds)
    monkeypatch.setattr(gpus, "_smi_script", gpus._smi_script.__wrapped__)


def folders(guest):
    return list((guest.root / "tmp").iterdir())


def sleepers(guest):
    return sum(name == "sleep" for name, _ in processes_with(f"FLEETWATCH_SYSROOT={guest.root}"))


async def at_rest(guest):
    await until(lambda: not processes_with(f"FLEETWATCH_SYSROOT={guest.root}"))


async def finish_slowly(guest):
    """Leaves a saved report, and an nvidia-smi that waits again."""
    assert codes(probe(guest)) == ["smi.timeout"]
    guest.release()
    await at_rest(guest)
    guest.write("gate", "")


def test_it_is_waited_for_and_never_run_twice_at_once(guest):
    probe(guest)
    (symptom,) = probe(guest, at=7200 + 280).symptoms
    assert symptom.code == "smi.timeout"
    assert 280 <= symptom.evidence["running_s"] < 300
    assert guest.calls("calls") == 1


async def test_its_report_serves_every_later_probe_until_it_is_old(guest):
    await finish_slowly(guest)
    for _ in range(2):
        report = probe(guest, at=7200 + 100)
        assert (len(report.gpus), codes(report)) == (2, [])
        assert 80 < report.gpus_age < 110
    assert guest.calls("calls") == 2

    report = probe(guest, at=7200 + 250)
    assert report.gpus is None
    assert codes(report) == ["smi.timeout"]


async def test_a_report_is_private_and_belongs_to_one_boot(guest):
    await finish_slowly(guest)
    (folder,) = folders(guest)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    guest.boot()
    assert probe(guest).gpus is None
    assert not folder.exists()


async def test_a_link_in_the_folders_place_is_not_read(guest):
    await finish_slowly(guest)
    (folder,) = folders(guest)
    folder.symlink_to(folder.rename(guest.root / "elsewhere"))
    assert probe(guest).gpus is None


async def test_nothing_is_left_once_it_is_quick_again(guest):
    await finish_slowly(guest)
    guest.release()
    await until(lambda: probe(guest).gpus and not folders(guest))


def test_after_five_minutes_it_is_hung(guest):
    probe(guest)
    assert codes(probe(guest, at=7200 + 300)) == HUNG


async def test_a_hung_one_is_ended_though_no_probe_comes_again(guest, monkeypatch):
    with monkeypatch.context() as patch:
        set_limit(patch, 4)
        probe(guest)
    await at_rest(guest)

    report = probe(guest, at=7200 + 3900)
    assert codes(report) == HUNG
    assert report.symptoms[0].evidence["running_s"] < 10
    assert guest.calls("calls") == 2

    guest.release()
    await at_rest(guest)
    assert codes(probe(guest)) == []


async def test_a_hang_of_long_ago_does_not_make_a_slow_run_hung(guest, monkeypatch):
    with monkeypatch.context() as patch:
        set_limit(patch, 1)
        probe(guest)
    await at_rest(guest)
    assert codes(probe(guest, at=7200 + 86400)) == ["smi.timeout"]


async def test_one_that_cannot_be_killed_stays_hung_and_alone(guest, monkeypatch):
    # State D cannot be had on demand. A process group of its own outlives the kill as well.
    survivor = f'{shutil.which("timeout", path="/usr/bin:/bin")} 60 sh "$HOME/hang"'
    guest.write("hang", guest.hang)
    guest.install("nvidia-smi", f"[ $1 = -q ] || exit; echo >>calls; {survivor}; echo '{REPORT}'")
    set_limit(monkeypatch, 1)
    probe(guest)
    for minutes in (5, 6, 60):
        assert codes(probe(guest, at=7200 + 60 * minutes)) == HUNG
    assert guest.calls("calls") == 1
    guest.release()
    await until(lambda: probe(guest).gpus)


async def test_a_probe_that_meets_anothers_quick_run_still_gets_a_report(guest):
    guest.keys = {}
    with ThreadPoolExecutor() as pool:
        first = pool.submit(guest.probe)
        await until(lambda: guest.calls("calls"))
        second = pool.submit(guest.probe)
        await until(lambda: sleepers(guest) > 1)
        assert guest.calls("calls") == 1
        guest.release()
        assert first.result().gpus
        assert second.result().gpus
    assert not folders(guest)
