import shutil
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from fleetwatch.guest import prober, probes
from fleetwatch.model.health import ProbeResult, Verdict
from fleetwatch.model.rules import rule_for
from fleetwatch.ssh.client import SshOutput
from tests.guest.probes.guest import ECC, NONCE, RECORD, REPORT, XID, codes, fleet
from tests.support.processes import processes_with
from tests.support.waiting import until

QUICK = {"probe_timeout": "3s"}


def test_a_healthy_guest_shows_nothing_and_keeps_nothing(guest):
    before = set(guest.root.rglob("*"))
    first, second = guest.probe(), guest.probe()
    assert codes(first) == []
    assert first.uptime == 7200
    assert first.has_smi is False
    assert first == second
    assert set(guest.root.rglob("*")) == before


def test_hung_parts_lose_only_their_own_sections(guest):
    guest.install("nvidia-smi", f"trap '' TERM; {guest.hang}")
    guest.install("df", guest.hang)
    guest.log_kernel(XID.format(79))
    assert guest.codes(ssh=QUICK) == ["smi.timeout", "probe.part_lost", "xid.79"]


async def test_what_survives_its_kill_is_not_started_again_until_it_ends(guest):
    # State D cannot be had on demand. A process group of its own outlives the kill as well.
    survivor = f'{shutil.which("timeout", path="/usr/bin:/bin")} 60 sh "$HOME/hang"'
    guest.write("hang", guest.hang)
    guest.install("df", f"[ $1 = -Pk ] || exit; echo >>calls; {survivor}")
    for _ in range(3):
        guest.record = RECORD  # as another controller would
        assert guest.codes(ssh=QUICK) == ["probe.part_lost"]
    assert guest.calls("calls") == 1
    guest.release()
    await until(lambda: not guest.codes())


def test_endless_output_loses_only_its_own_section(guest):
    guest.install("nvidia-smi", "exec yes .")
    guest.log_kernel(XID.format(79))
    assert guest.codes() == ["smi.incomplete", "xid.79"]
    assert len(guest.output) < 1_100_000


def test_output_that_is_cut_off_is_never_healthy_nor_a_hang(guest):
    guest.install("nvidia-smi", f"echo '{REPORT}'")
    assert guest.codes() == []
    for length in range(len(guest.output)):
        found = codes(
            prober.read_output(SshOutput(guest.output[:length], True), guest.parts, NONCE, 30)
        )
        assert Verdict.UNKNOWN in {rule_for(code).verdict for code in found}
        assert "smi.timeout" not in found


WORDS = (
    "\n", " ", "| ", "= p ", "0", "2", "9" * 5000, ".000000 ", "%", "@", "@unreadable", "- works",
    "read 1", "exit ", "mark 1:1:1,1,1,1,1", "since ", "cursor ", "ended ", "busy", "idle",
    "total ", "free ", "space a 1 1 1 ", "users ", "GPU 0: ", "Link 0: ", "denied ", "\x1b[2J", "²",
    "events HTTP/1.1 200\n", "action HTTP/1.1 200\n", "events ", "action ", '{"Events": [', "]}",
    '{"Resources": 1}', "[" * 5000, "name HTTP/1.1 200\n", XID.format(79), ECC,
)  # fmt: skip


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=5)), st.sampled_from(["azure", "ec2"]))
def test_no_output_crashes_a_parser_or_the_next_probe(words, cloud):
    settings = fleet(
        logs="*.log", log_units="a", units="a", mounts="/a", heartbeat="a", notices=cloud,
        pattern=[{"name": "p", "match": "p"}],
        check=[{"name": "c", "command": "true", "every": "1m"}],
    )  # fmt: skip
    parts = probes.probes_for(RECORD, settings)
    for part in [*parts, *(part.then for part in parts if part.then)]:
        report = part.parse("".join(words), ProbeResult(boot_id="b", uptime=1e5))
        assert codes(report) is not None
        assert all(symptom.message.isprintable() for symptom in report.symptoms)
        probes.probes_for(replace(RECORD, bookmarks=report.bookmarks), settings)


def test_bookmarks_stand_still_while_nothing_happens(guest):
    guest.append("job.log", "step 1\n")
    guest.keys = {"logs": "~/*.log", "check": [{"name": "c", "command": "date"}]}
    first = guest.probe().bookmarks
    guest.set_uptime(9000)
    guest.log_kernel("eth0: link up")
    assert guest.probe().bookmarks == first
    assert set(first) == {"kernel", "logs", "check.c"}


async def test_a_part_that_is_killed_early_leaves_the_others_in_order(guest):
    guest.install("nvidia-smi", f"[ $1 = nvlink ] || {{ sleep 3; echo '{REPORT}'; }}")
    guest.install("systemctl", guest.hang)
    guest.keys = {"units": "a", "heartbeat": "beat", "ssh": {"probe_timeout": "6s"}}
    guest.log_kernel(XID.format(79))
    found = set(guest.codes()) - {"smi.timeout"}  # which a busy computer may add
    assert found == {"probe.part_lost", "heartbeat.stale", "xid.79"}
    await until(lambda: not processes_with(f"FLEETWATCH_SYSROOT={guest.root}"))
