"""What is remembered of logs, against "A job's log" and "Memory" in docs/verdicts.md."""

from dataclasses import replace

from fleetwatch.model.health import Symptom, Verdict
from fleetwatch.policy import log_symptoms
from fleetwatch.policy.situation import Peers
from tests.policy.builders import (
    BOOT,
    HOUR,
    NOW,
    a_gpu,
    a_machine,
    a_probe_result,
    a_record,
    a_situation,
    cases,
    counts_of,
)


def logged(code="job.ecc", line="CUDA error: uncorrectable ECC", **evidence):
    return Symptom(code, code, {"line": line, "local": True} | evidence)


def after_reading(*symptoms, record=None, **situation):
    record = record or a_record()
    noted = log_symptoms.remember(record, a_probe_result(), symptoms, a_situation(**situation))
    return replace(record, noted=noted)


@cases(
    "code, result, hours, is_kept",
    {
        "a fault lasts for its boot": ("xid.79", a_probe_result(), 100, True),
        "and never for another": ("xid.79", a_probe_result(boot_id="next"), 0, False),
        "a warning is shown for a day": ("xid.94", a_probe_result(), 23, True),
        "and no longer": ("xid.94", a_probe_result(), 24, False),
        "the driver has reset that card": (
            "xid.119",
            a_probe_result(recovered=("0000:19:00",)),
            0,
            False,
        ),
        "it has reset another card": (
            "xid.119",
            a_probe_result(recovered=("0000:1a:00",)),
            0,
            True,
        ),
        "a reset does not undo a need to move": (
            "xid.79",
            a_probe_result(recovered=("0000:19:00",)),
            0,
            True,
        ),
    },
)
def test_how_long_a_line_is_remembered(code, result, hours, is_kept):
    record = after_reading(logged(code, bus_id="0000:19:00"))
    kept = log_symptoms.remember(record, result, (), a_situation(now=NOW + hours * HOUR))
    assert bool(kept) is is_kept


ON_NFS = {"local": False, "file": "nfs:7"}


@cases(
    "ours, theirs, is_shared",
    {
        "the same line on a peer": (logged(), logged(), True),
        "another line on a peer": (logged(), logged(line="other words"), False),
        "another line of the same shared file": (
            logged(**ON_NFS),
            logged(line="other words", **ON_NFS),
            True,
        ),
        "each kernel's log is its own": (logged("xid.79"), logged("xid.79"), False),
    },
)
def test_whether_a_line_is_shared(ours, theirs, is_shared):
    record = after_reading(ours, counts=counts_of(after_reading(theirs)))
    assert record.noted[0].shared is is_shared


def test_a_machine_does_not_share_a_line_with_itself():
    record = after_reading(logged())
    assert not after_reading(record=record, counts=counts_of(record)).noted[0].shared


def test_a_line_stays_shared_after_the_peer_has_rebooted():
    record = after_reading(logged(), counts=counts_of(after_reading(logged())))
    assert after_reading(record=record, counts=counts_of(record)).noted[0].shared


@cases(
    "line, is_relayed",
    {
        "a peer's name": ("ECC error on vm1.internal", True),
        "a peer's address": ("ECC error from 10.0.0.2.", True),
        "its own name": ("ECC error on vm0", False),
        "a longer name": ("ECC error on vm10", False),
    },
)
def test_a_line_that_names_a_peer_is_relayed(line, is_relayed):
    peer = a_record(machine=a_machine("vm1", private_address="10.0.0.2"))
    record = after_reading(logged(line=line), peers=Peers({"own": a_record(), "peer": peer}))
    assert record.noted[0].symptom.evidence.get("relayed", False) is is_relayed


@cases(
    "symptom, probed_at, expected",
    {
        "a line that could lead to a repair": (logged(), NOW - 1, True),
        "not once they have been": (logged(), NOW, False),
        "not for a relayed line": (logged(relayed=True), NOW - 1, False),
        "not for the application's own error": (logged("job.out_of_memory"), NOW - 1, False),
        "not for the kernel's log": (logged("xid.79"), NOW - 1, False),
    },
)
def test_when_the_peers_must_be_probed(symptom, probed_at, expected):
    peers = Peers(probed_at=probed_at)
    record = after_reading(symptom, peers=peers)
    assert log_symptoms.awaits_peers(record, a_situation(peers=peers)) is expected


@cases(
    "peers, readings",
    {
        "here alone": ([], 2),
        "not while a peer logs that error": ([after_reading(logged(line="other words"))], 0),
    },
)
def test_whether_a_line_counts_as_recurring(peers, readings):
    record = after_reading(logged())
    again = after_reading(logged(), record=record, counts=counts_of(record, *peers))
    assert again.noted[0].readings == readings


@cases(
    "log_read, busy, survived",
    {
        "from before our first look, on a card in use": (None, True, True),
        "on an idle card": (None, False, False),
        "logged while we watched": (BOOT, True, False),
    },
)
def test_whether_work_has_survived_a_line(log_read, busy, survived):
    record, result = a_record(kernel_log_read=log_read), a_probe_result(gpus=(a_gpu(busy=busy),))
    [kept] = log_symptoms.remember(record, result, [logged("xid.79")], a_situation())
    assert kept.survived is survived


def test_a_links_drops_add_up_over_probes():
    drop = Symptom("network.link_flap", "", {"port": "eth1", "count": 2})
    (kept,) = after_reading(drop, record=after_reading(drop)).noted
    assert kept.symptom.evidence["count"] == 4


def test_a_nonfatal_nvlink_error_does_not_replace_a_fatal_one():
    fatal = logged("xid.149", severity="fatal")
    nonfatal = replace(logged("xid.149", severity="nonfatal"), verdict=Verdict.WARN)
    record = after_reading(nonfatal, record=after_reading(fatal))
    assert [kept.symptom for kept in record.noted] == [fatal, nonfatal]


def test_an_nvlink_error_that_a_release_stored_with_no_severity_still_only_warns():
    (kept,) = after_reading(record=after_reading(logged("xid.149"))).noted
    assert kept.symptom.verdict is Verdict.WARN


@cases(
    "recovered, is_kept",
    {"a card's": ("0000:19:00", False), "an adapter's": ("0000:d2:00", True)},
)
def test_which_reset_clears_a_line_that_names_no_card(recovered, is_kept):
    result = a_probe_result(gpus=(a_gpu(bus_id="00000000:19:00.0"),), recovered=(recovered,))
    record = after_reading(logged("driver.needs_reset"))
    assert bool(log_symptoms.remember(record, result, (), a_situation())) is is_kept
