"""`address = "id"`, through the commands that dial machines or hand out their addresses."""

from pathlib import Path


async def test_a_fleet_is_dialled_by_id_and_hands_out_private_addresses(lab, fleetwatch):
    vm = await lab.add("a", "ec2")
    ssh_config = Path.home() / ".ssh/config"
    ssh_config.parent.mkdir()
    ssh_config.write_text(f"Host {vm.id}\nHostname {vm.private_address}\n")
    fleetwatch.configure(lab.config("observe") + '\n[fleet.ssh]\naddress = "id"\n')
    machine = (await fleetwatch("sweep", "--json")).machines["a"]
    assert machine["verdict"] == "healthy"
    assert (await fleetwatch("hosts", machine["fleet"])).out.split() == [vm.private_address]
    assert "hello" in (await fleetwatch("exec", "a", "--", "echo", "hello")).out
    ssh_config.unlink()
    assert "give it a ProxyCommand" in " ".join((await fleetwatch("doctor")).out.split())
