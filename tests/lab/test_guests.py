import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fleetwatch.lab import Lab, LabError, guest_disk
from fleetwatch.lab.guests import asyncssh
from tests.support.waiting import until

BOOT_ID = 'cat "$FLEETWATCH_SYSROOT/proc/sys/kernel/random/boot_id"'


def connect(lab, address, **options):
    defaults = {"username": lab.ssh_user, "client_keys": [lab.ssh_key], "known_hosts": None}
    return asyncssh.connect(
        address, lab.ssh_port, config=None, agent_path=None, **{**defaults, **options}
    )


async def run(lab, vm, script):
    async with connect(lab, vm.private_address) as connection:
        return await connection.run("sh -s", input=script)


async def host_key(lab, vm):
    async with connect(lab, vm.public_address) as connection:
        return connection.get_server_host_key().public_data


async def first_gpu(lab, vm):
    """Its UUID, then its volatile and lifetime counts of uncorrectable errors."""
    gpu = ElementTree.fromstring((await run(lab, vm, "nvidia-smi -q -x")).stdout).find("gpu")
    counts = [int(count.text) for count in gpu.iterfind("ecc_errors/*/dram_uncorrectable")]
    return gpu.findtext("uuid"), counts


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


async def test_commands_really_run_in_a_clean_environment(lab):
    vm = await lab.add("a", gpus=2)
    script = "cat $FLEETWATCH_SYSROOT/sys/bus/pci/devices/*/vendor; echo x$AZURE_CLIENT_ID >&2"
    done = await run(lab, vm, f"{script}; exit 3")
    assert (done.stdout, done.stderr, done.exit_status) == ("0x10de\n0x10de\n", "x\n", 3)
    assert (await run(lab, vm, "kill -KILL 0")).returncode == -9
    assert len((await run(lab, vm, "head -c 5000000 /dev/zero")).stdout) == 5_000_000


async def test_another_key_or_user_is_refused(lab):
    vm = await lab.add("a")
    stranger = asyncssh.generate_private_key("ssh-ed25519")
    for options in ({"client_keys": [stranger]}, {"username": "root"}):
        with pytest.raises(asyncssh.PermissionDenied):
            await connect(lab, vm.private_address, **options)


@pytest.mark.parametrize(("cloud", "uuid_follows_the_vm"), [("azure", True), ("ec2", False)])
async def test_errors_stay_with_the_card(lab, cloud, uuid_follows_the_vm):
    vm = await lab.add("a", cloud, spot=False)
    lab.break_gpu("a")
    uuid, counts = await first_gpu(lab, vm)
    assert counts == [28, 28]
    await lab.reboot("a")
    assert await first_gpu(lab, vm) == (uuid, [0, 28])
    await lab.stop("a")
    await lab.start("a")
    new_uuid, counts = await first_gpu(lab, vm)
    assert (new_uuid == uuid) is uuid_follows_the_vm
    assert counts == [0, 0]


async def test_a_move_keeps_the_host_key_and_home_but_not_the_scratch_disk(lab):
    vm = await lab.add("a")
    key = await host_key(lab, vm)
    boot = await run(lab, vm, f"touch kept ../mnt/lost; {BOOT_ID}")
    await lab.stop("a")
    await lab.start("a")
    assert await host_key(lab, vm) == key != await host_key(lab, await lab.add("b"))
    assert (await run(lab, vm, BOOT_ID)).stdout != boot.stdout
    assert (await run(lab, vm, "ls; ls ../mnt")).stdout == "kept\n"


async def test_an_eviction_drops_connections_and_kills_commands(lab):
    vm = await lab.add("a")
    detached = int((await run(lab, vm, "sleep 600 >/dev/null 2>&1 & echo $!")).stdout)
    async with connect(lab, vm.private_address) as connection:
        process = await connection.create_process("sleep 600 & echo $!; wait")
        attached = int(await process.stdout.readline())
        await lab.evict("a")
        await connection.wait_closed()
    assert process.exit_status is None
    await until(lambda: not is_alive(attached) and not is_alive(detached))


async def test_a_machine_runs_before_it_answers(lab):
    vm = await lab.add("a", running=False)
    lab.boot_without_ssh("a")
    await lab.start("a")
    assert vm.power == "running"
    assert not vm.healthy
    assert vm.ssh_up_at is None
    with pytest.raises(ConnectionRefusedError):
        await connect(lab, vm.private_address)
    await lab.reboot("a")
    assert vm.healthy


async def test_nvidia_smi_is_overridden_until_the_next_boot(lab):
    vm = await lab.add("a")
    lab.set_smi("a", "GPU is lost\n", status=15)
    done = await run(lab, vm, "nvidia-smi -q -x")
    assert (done.stdout, done.exit_status) == ("GPU is lost\n", 15)
    await lab.reboot("a")
    assert (await first_gpu(lab, vm))[1] == [0, 0]


async def test_the_controllers_nvidia_smi_is_hidden(tmp_path, monkeypatch):
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("nvidia-smi", "other"):
        (programs / name).symlink_to("/bin/true")
    monkeypatch.setattr(guest_disk, "_SYSTEM_PATH", (str(programs), "/bin"))
    async with Lab(tmp_path) as lab:
        vm = await lab.add("a", gpus=0)
        assert (await run(lab, vm, "other && nvidia-smi")).exit_status == 127
        assert (await run(lab, vm, "other")).exit_status == 0


async def test_labs_run_side_by_side_and_one_seed_gives_the_same_machines(lab, tmp_path):
    async with Lab(tmp_path / "other") as other:
        mine, theirs = await lab.add("a"), await other.add("a")
        assert (mine.id, await host_key(lab, mine)) == (theirs.id, await host_key(other, theirs))
    with pytest.raises(LabError, match="already running"):
        await Lab(lab.folder).__aenter__()


async def test_the_config_has_a_fleet_for_each_cloud_in_use(lab):
    await lab.add("a", "ec2")
    [fleet] = tomllib.loads(lab.config("observe", all=None, tags={"a b": "c"}))["fleet"]
    assert (fleet["name"], fleet["mode"], fleet["tags"]) == ("train", "observe", {"a b": "c"})
    assert "all" not in fleet
