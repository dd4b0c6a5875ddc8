"""A row of docs/machines.md each: the real command and the real SDKs, against the lab."""

import signal

import pytest

from fleetwatch.lab.model import Power
from tests.cli.helpers import actions
from tests.support.waiting import until

LAUNCHING = {
    "all": None,
    "tags": {"role": "gpu"},
    "size": 2,
    "launch_template": "train",
    "allow_replace": True,
}


def live(lab):
    return [vm for vm in lab.vms.values() if vm.power is not Power.DELETED]


def machines_and_codes(fleetwatch, name):
    return [
        (event["machine"], event.get("code"))
        for event in fleetwatch.events
        if event["event"] == name
    ]


@pytest.mark.parametrize(
    ("restart", "started"),
    [
        ("spot", ["evicted"]),
        ("evicted", ["evicted"]),
        ("always", ["evicted", "stopped"]),
        ("never", []),
    ],
)
async def test_azure_spot_is_restarted_by_the_activity_log(lab, fleetwatch, restart, started):
    lab.timings.activity_log_lag = 0
    for name in ("evicted", "stopped"):
        await lab.add(name)
    await lab.evict("evicted")
    await lab.stop("stopped")
    fleetwatch.configure(lab.config(restart=restart))
    assert (await fleetwatch("sweep")).code == 0
    assert sorted(actions(lab)) == [("start", name) for name in started]


async def test_a_stop_that_was_taken_for_an_eviction_is_made_again(lab, fleetwatch):
    vm = await lab.add("a")
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    lab.timings.activity_log_lag = 3600
    await lab.stop("a")
    await fleetwatch("sweep")
    assert vm.power is Power.RUNNING
    lab.timings.activity_log_lag = 0
    result = await fleetwatch("sweep")
    assert (actions(lab), vm.power) == ([("start", "a"), ("deallocate", "a")], Power.STOPPED)
    assert "the records now show that it was deallocated by" in result.out


async def test_a_fleet_that_its_owner_deallocates_stays_off(lab, fleetwatch):
    names = [(await lab.add(f"vm{number}")).name for number in range(4)]
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    lab.timings.activity_log_lag = 3600
    for name in names:
        await lab.stop(name)
    assert "perhaps on purpose" in (await fleetwatch("sweep")).out
    lab.timings.activity_log_lag = 0
    assert (await fleetwatch("sweep")).code == 0
    assert actions(lab) == []


async def test_what_an_eviction_deletes_is_handed_to_the_replace_command(lab, fleetwatch, tmp_path):
    lab.timings.activity_log_lag = 0
    for name in ("evicted", "deleted", "other"):
        await lab.add(name, delete_on_eviction=True)
    made = tmp_path / "made"
    fleetwatch.configure(lab.config(replace=f'echo "$FLEETWATCH_MACHINE" >> {made}'))
    daemon = await fleetwatch.daemon()
    await lab.delete("deleted")
    await lab.evict("evicted")
    await fleetwatch.logs("action.succeeded", action="launch")
    await lab.add("evicted", delete_on_eviction=True)
    await until(lambda: len(machines_and_codes(fleetwatch, "machine.explained")) == 2)
    await daemon.end(signal.SIGTERM)
    assert (await fleetwatch("sweep")).code == 0
    assert made.read_text() == "evicted\n"
    causes = sorted(machines_and_codes(fleetwatch, "machine.explained"))
    assert causes == [("deleted", "requested"), ("evicted", "evicted")]


@pytest.mark.parametrize(
    ("kind", "calls"),
    [("ephemeral", ["redeploy"]), ("delete_on_eviction", ["deallocate", "start"])],
)
async def test_a_move_that_risks_the_disk_needs_consent(lab, fleetwatch, kind, calls):
    await lab.add("a", bad=True, **{kind: True})
    fleetwatch.configure(lab.config())
    refused = await fleetwatch("sweep", "--json")
    assert refused.code == 1, refused.out + refused.err
    assert actions(lab) == []
    assert "allow_replace = true" in refused.machines["a"]["note"]
    fleetwatch.configure(lab.config(allow_replace=True))
    assert (await fleetwatch("sweep", "--json")).machines["a"]["verdict"] == "healthy"
    assert actions(lab) == [(call, "a") for call in calls]


async def test_a_vm_shut_down_from_inside_is_still_billed(lab, fleetwatch):
    await lab.add("a")
    await lab.shut_down("a")
    fleetwatch.configure(lab.config())
    result = await fleetwatch("sweep")
    assert result.code == 0, result.out + result.err
    assert actions(lab) == []
    assert "still billed" in result.out


@pytest.mark.parametrize("flexible", [False, True])
async def test_scale_set_members_are_moved_and_restarted(lab, fleetwatch, flexible):
    lab.timings.activity_log_lag = 0
    await lab.add_scale_set("set", 3, flexible=flexible)
    lab.break_gpu("set_0")
    lab.keep_host("set_0")
    await lab.evict("set_1")
    fleetwatch.configure(lab.config())
    result = await fleetwatch("sweep", "--json")
    assert [machine["verdict"] for machine in result.json["machines"]] == ["healthy"] * 3
    assert [name for name, vm in actions(lab) if vm == "set_0"] == [
        "deallocate",
        "start",
        "redeploy",
    ]
    assert [name for name, vm in actions(lab) if vm != "set_0"] == ["start"]


async def test_azure_interruptions_between_two_sweeps_get_their_causes(lab, fleetwatch):
    lab.timings.activity_log_lag = 0
    for name in ("restarted", "crashed", "reimaged", "recreated", "quiet"):
        await lab.add(name)
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    await lab.restart("restarted")
    await lab.crash_host("crashed")
    await lab.reimage("reimaged")
    await lab.recreate("recreated")
    await lab.reboot("quiet")
    machines = (await fleetwatch("sweep", "--json")).json["machines"]
    assert [machine["power"] for machine in machines if machine["needs_attention"]] == ["gone"]
    assert actions(lab) == []
    assert {name for name, _ in machines_and_codes(fleetwatch, "machine.rebooted")} == {
        "restarted",
        "crashed",
        "quiet",
    }
    assert {name for name, _ in machines_and_codes(fleetwatch, "machine.reprovisioned")} >= {
        "reimaged",
        "recreated",
    }
    assert sorted(machines_and_codes(fleetwatch, "machine.explained")) == [
        ("crashed", "host_failed"),
        ("recreated", "requested"),
        ("reimaged", "reimaged"),
        ("restarted", "rebooted"),
    ]


async def test_ec2_is_stopped_and_started_and_what_it_evicted_is_left_to_it(lab, fleetwatch):
    lab.timings.ec2_restart, lab.timings.spot_request_lag = 3600, 1
    await lab.add("spot", "ec2", bad=True)
    await lab.add("on-demand", "ec2", spot=False, bad=True)
    await lab.add("evicted", "ec2")
    await lab.evict("evicted")
    fleetwatch.configure(lab.config())
    machines = (await fleetwatch("sweep", "--json")).machines
    assert machines["spot"]["verdict"] == machines["on-demand"]["verdict"] == "healthy"
    assert "only EC2" in machines["evicted"]["note"]
    assert {vm for _, vm in actions(lab)} == {"spot", "on-demand"}


async def test_one_time_spot_is_kept_at_size_across_a_crash(lab, fleetwatch):
    lab.ec2.add_template("train")
    for name in ("evicted", "terminated"):
        await lab.add(name, "ec2", one_time=True, tags={"role": "gpu"})
    fleetwatch.configure(lab.config(**LAUNCHING, subnets=["subnet-a", "subnet-b"]))
    lab.ec2.sell_out("subnet-a")
    lab.ec2.hide_launches(2)
    daemon = await fleetwatch.daemon()
    await lab.delete("terminated")
    await fleetwatch.logs("action.blocked", code="deleted")
    await lab.evict("evicted")
    await until(lambda: lab.ec2.launched)
    await daemon.end(signal.SIGKILL)
    result = await fleetwatch("sweep", "--json")
    assert result.code == 0, result.out + result.err
    assert result.machines["evicted"]["verdict"] == "healthy"
    assert len(lab.ec2.launched) == len(live(lab)) == 1


@pytest.mark.parametrize(
    ("kind", "calls"),
    [("one_time", ["TerminateInstances", "RunInstances"]), ("auto_scaling", ["SetInstanceHealth"])],
)
async def test_what_cannot_be_stopped_is_replaced_with_consent(lab, fleetwatch, kind, calls):
    lab.ec2.add_template("train")
    bad = await lab.add("bad", "ec2", bad=True, tags={"role": "gpu"}, **{kind: True})
    await lab.add("good", "ec2", tags={"role": "gpu"}, **{kind: True})
    fleetwatch.configure(lab.config(**LAUNCHING | {"allow_replace": False}))
    assert (await fleetwatch("sweep")).code == 1
    assert actions(lab) == []
    fleetwatch.configure(lab.config(**LAUNCHING))
    await fleetwatch("sweep")
    await until(lambda: [vm.healthy for vm in live(lab)] == [True, True])
    assert (await fleetwatch("sweep")).code == 0
    assert bad.power == Power.DELETED
    assert [name for name, _ in actions(lab)] == calls


async def test_ec2_status_checks_and_events_are_findings(lab, fleetwatch):
    for name in ("failing", "retiring"):
        await lab.add(name, "ec2", spot=False)
    lab.ec2.impair("failing", "system")
    lab.ec2.schedule("retiring", "instance-retirement", in_seconds=14 * 86400)
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    assert actions(lab) == []  # a check that has only just failed may pass again

    lab.ec2.impair("failing", "system", seconds_ago=600)
    await fleetwatch("sweep")  # it is idle only at the second probe that finds no work
    result = await fleetwatch("sweep", "--json")
    assert actions(lab) == [("StopInstances", "failing"), ("StartInstances", "failing")]
    (warning,) = result.machines["retiring"]["findings"]
    assert result.code == 0, result.out + result.err
    assert warning["code"] == "cloud.retirement"
    assert warning["verdict"] == "warn"


async def test_a_static_host_is_moved_by_the_users_command(lab, fleetwatch, tmp_path):
    vm = await lab.add("a", bad=True)
    asked = tmp_path / "asked"
    static = dict.fromkeys(["subscription", "resource_group", "endpoint_url", "ca_file"])
    static |= {"cloud": "static", "hosts": [vm.private_address]}
    move = f'echo "$FLEETWATCH_HOOK $FLEETWATCH_ADDRESS" >> {asked}'
    fleetwatch.configure(lab.config(mode="observe", **static, move=move))
    assert "would be moved" in (await fleetwatch("sweep")).out
    fleetwatch.configure(lab.config(**static, move=move))
    sweep = await fleetwatch.start("sweep")
    await fleetwatch.logs("action.succeeded")
    await sweep.end(signal.SIGKILL)
    await lab.redeploy("a")
    assert (await fleetwatch("sweep")).code == 0
    assert asked.read_text() == f"move {vm.private_address}\n"
    assert machines_and_codes(fleetwatch, "repair.succeeded")


async def test_a_repair_by_order_sees_the_successor_launched(lab, fleetwatch):
    lab.ec2.add_template("train")
    for name in ("a", "b"):
        await lab.add(name, "ec2", one_time=True, tags={"role": "gpu"})
    fleetwatch.configure(lab.config(**LAUNCHING))
    await fleetwatch("sweep")
    result = await fleetwatch("repair", "a")
    assert [name for name, _ in actions(lab)] == ["TerminateInstances", "RunInstances"]
    assert result.code == 0, result.out + result.err
    assert "a has been launched anew" in result.out


async def test_a_controllers_machine_is_reported_and_handed_back_with_consent(lab, fleetwatch):
    await lab.add("node", "ec2", spot=False, bad=True, tags={"karpenter.sh/nodepool": "gpu"})
    fleetwatch.configure(lab.config())
    refused = await fleetwatch("sweep", "--json")
    assert refused.code == 1, refused.out + refused.err
    assert actions(lab) == []
    assert "Karpenter manages it" in refused.machines["node"]["note"]

    fleetwatch.configure(lab.config(allow_replace=True))
    await fleetwatch("sweep")
    assert actions(lab) == [("TerminateInstances", "node")]


async def test_a_capacity_block_instance_is_replaced_with_consent(lab, fleetwatch):
    await lab.add("a", "ec2", spot=False, bad=True, tags=LAUNCHING["tags"])
    lab.ec2.put_in_capacity_block("a")
    lab.ec2.add_template("train", in_capacity_block=True)
    fleetwatch.configure(lab.config(**LAUNCHING | {"size": 1}))
    daemon = await fleetwatch.daemon()
    await until(lambda: lab.ec2.launched and lab.ec2.launched[0].healthy)
    await daemon.end(signal.SIGTERM)
    assert {name for name, _ in actions(lab)} == {"TerminateInstances", "RunInstances"}


async def test_a_start_that_fails_for_kms_is_explained(lab, fleetwatch):
    await lab.add("a", "ec2", spot=False, bad=True)
    lab.ec2.fail_starts("a")
    fleetwatch.configure(lab.config())
    daemon = await fleetwatch.daemon()
    await fleetwatch.logs("action.failed", action="start")
    [failed] = [event for event in fleetwatch.events if event["event"] == "action.failed"]
    for text in (failed["reason"], (await fleetwatch("status")).out):
        assert "The KMS key provided is in an incorrect state" in " ".join(text.split())
        assert "kms:ReEncrypt*" in text
    await daemon.end(signal.SIGTERM)
