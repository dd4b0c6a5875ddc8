"""Faults of a lab guest's other hardware, through real commands."""


async def test_a_dead_fabric_manager_is_rebooted_and_a_slow_port_only_warns(lab, fleetwatch):
    await lab.add("dead", "ec2", gpus=4)
    await lab.add("amd", "ec2", gpus=0)
    lab.devices("dead").set_fabric_manager("failed")
    lab.devices("amd").add_accelerators("amd", 8)
    for index, rate in enumerate((400, 100)):
        lab.devices("amd").set_port(index, rate=rate)
    fleetwatch.configure(lab.config(mode="observe"))
    machines = (await fleetwatch("sweep", "--json")).machines
    assert {name: [found["code"] for found in machines[name]["findings"]] for name in machines} == {
        "dead": ["gpu.fabric_down"],
        "amd": ["gpu.not_judged", "network.slow_link"],
    }

    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    machines = (await fleetwatch("sweep", "--json")).machines
    assert [call.name for call in lab.actions] == ["RebootInstances"]
    assert machines["dead"]["verdict"] == "healthy"
