"""Xid 154 tells of a reset."""

from tests.guest.probes.guest import XID, codes

ACTION = "NVRM: Xid (PCI:0000:01:00): 154, GPU recovery action changed from {} to {}"
ASKS = ACTION.format("0x0 (None)", "0x1 (GPU Reset Required)")
CLEARS = ACTION.format("0x1 (GPU Reset Required)", "0x0 (None)")


def test_it_withdraws_only_what_a_reset_cures_and_only_on_that_card(guest):
    elsewhere = XID.format(120).replace("01:00", "02:00")
    guest.log_kernel(XID.format(119), XID.format(120), XID.format(48), elsewhere, ASKS, CLEARS)
    report = guest.probe()
    found = [(symptom.code, symptom.evidence["bus_id"]) for symptom in report.logged]
    assert found == [("xid.48", "0000:01:00"), ("xid.120", "0000:02:00")]
    assert report.recovered == ("0000:01:00",)
    assert guest.probe().recovered == ()


def test_the_last_of_many_rounds_decides(guest):
    rounds = [XID.format(119), ASKS, CLEARS] * 20
    guest.log_kernel(*rounds)
    assert guest.codes() == []
    guest.log_kernel(*rounds, XID.format(119))
    assert codes(guest.probe()) == ["xid.119"]
