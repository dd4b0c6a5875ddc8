"""The replay of traces: its readers, its arithmetic, and that its comparison is fair."""

import json
import subprocess
import sys
from functools import partial

import pytest

from benchmarks.replay.causes import SIGNS
from benchmarks.replay.policies import POLICIES, Fleetwatch, Nothing, play
from benchmarks.replay.report import replay
from benchmarks.replay.traces import DAY, BadTrace, NodeFault, read_trace
from fleetwatch.guest.logs.kernel_log import kernel_symptoms
from fleetwatch.model.machine import Action
from fleetwatch.model.rules import rule_for
from tests.policy.tables import table
from tests.support.captures import ROOT

# Of two nodes, one is lost after 10 minutes, and another comes 20 minutes later.
EVICTION = "0,add,a\n0,add,b\n600000,remove,b\n1800000,add,c\n3600000,remove,a\n"
DBE = "GPU DBE(Double Bit ECC) > Threshold"


def fault(node, description, from_hour, to_hour, level="Hardware Failure"):
    kind = {"Level": level, "Class": "GPU", "Desc": description}
    return [
        {"node_id": node, "event_time": hour / 24, "event_type": edge, "fault_type": kind}
        for hour, edge in ((from_hour, "fault_start"), (to_hour, "fault_end"))
    ]


@pytest.fixture
def trace_of(tmp_path):
    def read(content):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / "trace").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_trace(tmp_path / "trace")

    return read


def column(by_policy, key):
    return {name: figures[key] for name, figures in by_policy.items()}


@table(
    "content, message",
    {
        "empty": ("\n", "it is empty"),
        "binary": (b"\x89PNG\xff", "not text"),
        "a first line that is wrong, and no header": ("0,join,a\n5,add,b", "line 1 reads"),
        "a time that is no number": ("0,add,a\nnan,add,b", "line 2: the time 'nan'"),
        "a node removed twice": ("0,remove,a\n5,remove,a", "line 2: 'a' is removed twice"),
        "a node added twice": ("0,add,a\n5,add,a", "line 2: 'a' is added twice"),
        "one moment": ("0,add,a", "spans no time"),
        "cut-off JSON": ('[{"node_id"', "not valid JSON"),
        "JSON of another kind": ({"events": []}, "not a list of events"),
        "a missing field": ([{"node_id": "a"}], "event 1 has no event_time"),
        "a cause that is only text": (
            [fault("a", DBE, 1, 2)[0] | {"fault_type": "GPU"}],
            "needs the texts Level",
        ),
    },
)
def test_a_bad_file_is_refused_with_its_cause(trace_of, content, message):
    with pytest.raises(BadTrace, match=message):
        trace_of(content)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(trace_of, encoding):
    assert trace_of(EVICTION.replace("\n", "\r\n").encode(encoding)) == trace_of(EVICTION)


def test_a_header_is_passed_over(trace_of):
    assert trace_of("time,event,node\n" + EVICTION) == trace_of(EVICTION)


def test_a_slice_has_from_its_start_the_nodes_that_it_only_removes(trace_of):
    trace = trace_of("60000,add,c\n120000,remove,a\n180000,remove,b\n")
    at_start = {change.node for change in trace.changes if change.is_added and not change.at}
    assert (trace.machines, trace.length, at_start) == (3, 120, {"a", "b", "c"})


def test_a_fault_of_no_length_is_one_fault_in_whatever_order_its_events_come(trace_of):
    [found] = trace_of(fault("a", DBE, 24, 24)[::-1]).faults
    assert (found.at, found.ends) == (DAY, DAY)


def test_overlapping_faults_are_paired_by_node_and_kind(trace_of):
    events = [*fault("a", DBE, 24, 96), *fault("a", "Fan", 48, 72), fault("b", DBE, 72, 0)[0]]
    spans = [(found.at / DAY, found.ends / DAY) for found in trace_of(events).faults]
    assert spans == [(1, 4), (2, 3), (3, float("inf"))]


@pytest.mark.parametrize("cause", SIGNS)
def test_the_product_knows_each_line_and_code_of_a_cause(cause):
    signs = SIGNS[cause]
    assert all(kernel_symptoms([line.format(bus="0000:10:00")]) for line in signs.kernel)
    assert all(rule_for(symptom.code) for symptom in signs.symptoms)


def test_an_eviction_costs_what_the_method_says(trace_of):
    queue = replay(trace_of(EVICTION))["queue"]
    hours = column(queue, "useful_hours")
    # Each lost node loses half a job. A start takes 45 s, and a boot 3.5 minutes.
    assert hours["nothing"] == pytest.approx((59 + 9) / 60, abs=0.002)
    assert hours["oracle"] - hours["nothing"] == pytest.approx((30 - 4.25) / 60, abs=0.002)
    assert hours["oracle"] - hours["shell"] == pytest.approx(0.5 / 60, abs=0.002)
    assert hours["oracle"] - 5 / 60 < hours["fleetwatch"] < hours["oracle"]
    assert queue["oracle"]["cloud_calls"] == 1


def test_only_the_oracle_escapes_a_fault_that_no_guest_shows(trace_of):
    queue = replay(trace_of(fault("a", "Power Supply Failure detected", 1, 11)))["queue"]
    hours = column(queue, "useful_hours")
    assert hours["nothing"] == hours["shell"] == hours["fleetwatch"] < 1 < 10 < hours["oracle"]
    assert queue["fleetwatch"]["machine_hours"]["unseen_fault"] == 10


def test_a_fault_that_only_warns_is_lost_whole_unless_a_rule_moves_the_machine(trace_of):
    trace = trace_of(fault("a", "Link Down", 1, 11))
    ours = replay(trace)["queue"]["fleetwatch"]
    assert (ours["fault_hours"], ours["share_of_gain"]) == ({"GPU: Link Down": 10}, 0)
    with_rule = {"fleetwatch": partial(Fleetwatch, moves_for=["host.infiniband_down"])}
    assert 0.99 < replay(trace, POLICIES | with_rule)["queue"]["fleetwatch"]["share_of_gain"] < 1


def test_the_oracle_waits_for_a_fault_that_ends_sooner_than_a_move(trace_of):
    events = [*fault("a", "Fan", 1, 1.05), *fault("b", "Fan", 2, 2)]
    assert replay(trace_of(events))["queue"]["oracle"]["cloud_calls"] == 0


def test_a_fault_is_repaired_as_quickly_after_years(trace_of):
    hour = 9 * 365 * 24
    queue = replay(trace_of(fault("a", DBE, hour, hour + 10)))["queue"]
    hours = column(queue, "useful_hours")
    assert hours["fleetwatch"] == pytest.approx(hours["oracle"], abs=1 / 60)
    assert hours["oracle"] > hours["nothing"] + 9


@pytest.mark.slow
def test_skipping_quiet_time_changes_no_figure(trace_of):
    causes = (DBE, "nvidia-smi Timeout", "GPU xid Error", "GPU Temperature High")
    events = [
        event
        for number, cause in enumerate(causes)
        for event in fault(f"n{number}", cause, number + 1, 5.5)
    ]
    skipped, polled = (replay(trace_of(events), skips=skips) for skips in (True, False))
    for workload, by_policy in polled.items():
        hours = column(by_policy, "useful_hours")
        assert column(skipped[workload], "useful_hours") == pytest.approx(hours, abs=0.02)
        assert column(skipped[workload], "cloud_calls") == column(by_policy, "cloud_calls")
        assert hours["nothing"] + 5 < hours["fleetwatch"] < hours["oracle"]
    assert polled["queue"]["fleetwatch"]["healthy_stopped"] == 0


class StopsAHealthyMachine(Nothing):
    async def run(self):
        self.world.call(Action.STOP, self.world.vms["vm0"])


class SeesAFalseFault(Fleetwatch):
    async def run(self):
        false_fault = NodeFault(0, "a", "Hardware Failure", "GPU", DBE)
        self.world.vms["vm0"].guest.show(false_fault)
        await super().run()


@pytest.mark.parametrize("policy", [StopsAHealthyMachine, SeesAFalseFault])
def test_a_healthy_machine_that_is_stopped_is_counted(trace_of, policy):
    assert play(trace_of(fault("a", "Fan", 1, 2)), policy).counts["healthy_stopped"] == 1


@pytest.mark.slow
def test_the_command_prints_json_and_needs_no_test_library(tmp_path):
    (tmp_path / "trace.csv").write_text(EVICTION)
    program = (
        "import runpy, sys; sys.modules.update(pytest=None, hypothesis=None);"
        "runpy.run_module('benchmarks.replay', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, tmp_path / "trace.csv", "--json"]
    report = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert {workload: list(report[workload]) for workload in report} == {
        "queue": list(POLICIES),
        "one_job": list(POLICIES),
    }
    assert report["queue"]["fleetwatch"]["healthy_stopped"] == 0
