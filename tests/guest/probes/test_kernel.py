from fleetwatch.guest.logs import kernel_log
from tests.guest.probes.guest import XID, codes
from tests.guest.test_device_lines import KERNEL, stamped
from tests.support.samples import sample

DENIED = "echo 'dmesg: read kernel buffer failed: Operation not permitted' >&2; exit 1"
# A line's number is its cursor.
JOURNAL = r"""
echo "$*" >>asked
show() { sed 's/] /] gpu1 kernel: /'; }
case "$*" in
*--show-cursor) tail -n 1 var/dmesg | show; echo "-- cursor: s=1;i=$(grep -c '' var/dmesg)" ;;
*--cursor=*) for last; do :; done; tail -n "+${last##*=}" var/dmesg | show ;;
*) show <var/dmesg ;;
esac
"""


ACTION = "NVRM: Xid (PCI:0000:01:00): 154, GPU recovery action changed from {} to {}"

ASKS = ACTION.format("0x0 (None)", "0x1 (GPU Reset Required)")

CLEARS = ACTION.format("0x1 (GPU Reset Required)", "0x0 (None)")


def test_a_line_is_read_once_whichever_tool_shows_it(guest):
    guest.log_kernel(XID.format(48))
    assert (guest.codes(), guest.codes()) == (["xid.48"], [])
    guest.install("journalctl", JOURNAL)
    guest.install("dmesg", DENIED)
    for number in (79, 95):
        guest.log_kernel(XID.format(number), "eth0: link up")
        assert guest.codes() == [f"xid.{number}"]
        asked = guest.calls("asked")
        assert (guest.codes(), guest.calls("asked")) == ([], asked + 1)


def test_a_new_boot_is_read_from_its_start(guest):
    guest.log_kernel("a", "b", XID.format(48))
    guest.probe()
    guest.boot()
    guest.log_kernel(XID.format(79))
    assert guest.codes() == ["xid.79"]


def test_a_wrapped_ring_and_shared_stamps_hide_nothing(guest):
    guest.write("var/dmesg", f"[ 5.000001] {XID.format(48)}\n[ 4.900000] {XID.format(63)}\n")
    assert (len(guest.codes()), guest.codes()) == (2, [])
    guest.append("var/dmesg", f"[ 5.000001] {XID.format(95)}\n")
    assert (guest.codes(), guest.codes()) == (["xid.95"], [])
    guest.write("var/dmesg", f"[ 86400.000001] {XID.format(79)}\n")
    assert (guest.codes(), guest.codes()) == (["xid.79"], [])


def test_a_flood_does_not_hide_a_later_fault(guest):
    guest.log_kernel(*(f"{XID.format(13)} at {n:x}" for n in range(20_000)), XID.format(79))
    assert sorted(guest.codes()) == ["xid.13", "xid.79"]
    assert len(guest.output) < 5000


def test_a_flood_of_many_kinds_is_read_over_several_probes(guest):
    guest.install("journalctl", JOURNAL)
    guest.log_kernel(*(f"NVRM: {'a' * (n % 30)} {'z' * (n // 30)}" for n in range(600)))
    guest.log_kernel(XID.format(79))
    assert [guest.codes() for _ in range(3)] == [[], ["xid.79"], []]


def test_an_empty_journal_is_not_a_clean_log_and_a_refused_sudo_is_left_alone(guest):
    guest.install("dmesg", DENIED)
    guest.install("sudo", "echo >>sudoed; exit 1")
    assert guest.codes() == guest.codes() == ["kernel.unreadable"]
    assert guest.calls("sudoed") == 1
    assert guest.codes(kernel_log=False) == []


def test_sudo_is_used_where_it_works(guest):
    guest.install("dmesg", DENIED)
    guest.install("sudo", '[ "$*" = "-n dmesg" ] && cat var/dmesg')
    assert guest.codes() == []
    guest.log_kernel(XID.format(79))
    assert guest.codes() == ["xid.79"]


def test_every_recorded_log_reads_the_same_through_the_script(guest, captures):
    for file in (captures / "gpu/kernel").glob("*.log"):
        guest.boot()
        guest.write("var/dmesg", file.read_bytes())
        direct = {
            symptom.code for symptom in kernel_log.kernel_symptoms(file.read_text().splitlines())
        }
        assert set(codes(guest.probe())) == direct, file.name


def test_xid_154_withdraws_only_what_a_reset_cures_and_only_on_that_card(guest):
    elsewhere = XID.format(120).replace("01:00", "02:00")
    guest.log_kernel(XID.format(119), XID.format(120), XID.format(48), elsewhere, ASKS, CLEARS)
    report = guest.probe()
    found = [(symptom.code, symptom.evidence["bus_id"]) for symptom in report.logged]
    assert found == [("xid.48", "0000:01:00"), ("xid.120", "0000:02:00")]
    assert report.recovered == ("0000:01:00",)
    assert guest.probe().recovered == ()


def test_the_last_of_many_resets_decides(guest):
    rounds = [XID.format(119), ASKS, CLEARS] * 20
    guest.log_kernel(*rounds)
    assert guest.codes() == []
    guest.log_kernel(*rounds, XID.format(119))
    assert codes(guest.probe()) == ["xid.119"]


def test_the_kernels_log_loses_no_fault(guest):
    guest.write("var/dmesg", sample("kernel.log"))
    assert set(guest.codes()) == {"xid.48", "sxid.nonfatal", "kernel.off_the_bus"}


def test_a_readable_journal_with_no_kernel_line_is_a_clean_log(guest):
    guest.install("dmesg", DENIED)
    guest.install("journalctl", '[ "$1" != --system ] || echo "gpu1 systemd[1]: Started."')
    assert guest.codes() == guest.codes() == []
    guest.install("journalctl", JOURNAL)
    guest.log_kernel(XID.format(79))
    assert guest.codes() == ["xid.79"]


def test_the_script_passes_on_every_devices_lines(guest):
    def kinds(symptoms):
        return {(symptom.code, symptom.verdict) for symptom in symptoms}

    for log, _ in KERNEL:
        guest.boot()
        guest.write("var/dmesg", stamped(log))
        assert kinds(guest.probe().logged) == kinds(kernel_log.kernel_symptoms(log.splitlines())), (
            log
        )


def test_the_drops_of_many_ports_are_each_counted(guest):
    guest.log_kernel(*(f"mlx5_core 0000:d{n}:00.0 eth{n}: Link down" for n in (*range(8),) * 3))
    assert [symptom.evidence["count"] for symptom in guest.probe().logged] == [3] * 8
