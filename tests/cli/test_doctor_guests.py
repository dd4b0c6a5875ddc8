"""What `doctor` says of the guests' own set-up."""

from tests.cli.test_doctor import said


async def test_a_glob_on_a_shared_file_system_is_named_before_it_matches_anything(
    lab, fleetwatch, tmp_path
):
    for name in ("a", "b"):
        await lab.add(name)
        (lab.sysroot(name) / "home/job.log").write_text("started\n")
    (tmp_path / "share").mkdir()
    lab.mount("b", tmp_path / "share", "lustre")
    fleetwatch.configure(lab.config(logs=["~/*.log", f"{tmp_path}/share/*/job.out"]))

    warning = said(await fleetwatch("doctor", "--json"), "logs", "warn")
    assert "job.out is on a shared file system (lustre) on b" in warning
    assert "*.log" not in warning


async def test_a_glob_that_matches_one_file_on_two_machines_is_named(lab, fleetwatch, tmp_path):
    await lab.add("a")
    await lab.add("b")
    (tmp_path / "all.log").write_text("started\n")
    fleetwatch.configure(lab.config(logs=[f"{tmp_path}/*.log"]))

    warning = said(await fleetwatch("doctor", "--json"), "logs", "warn")
    assert f"matches the same file, {tmp_path}/all.log, on a" in warning


async def test_a_slow_nvidia_smi_is_waited_for_and_persistence_mode_is_named(
    lab, fleetwatch, captures
):
    await lab.add("a")
    report = (captures / "gpu/smi-xml/a10-vgpu-clean.xml").read_text()
    lab.set_smi(
        "a", report.replace("persistence_mode>Enabled", "persistence_mode>Disabled"), delay=5
    )
    fleetwatch.configure(lab.config().replace("[ssh]\n", '[ssh]\nprobe_timeout = "6s"\n'))

    result = await fleetwatch("doctor", "--json")
    assert "s on a, where persistence mode is off => turn" in said(result, "nvidia-smi", "warn")
    assert result.code == 0


async def test_doctor_and_check_give_the_cure_for_remove_ipc(lab, fleetwatch):
    vm = await lab.add("a")
    lab.share_memory("a")
    fleetwatch.configure(lab.config())
    cure = "run `sudo loginctl enable-linger lab`"
    assert f"=> {cure}" in said(await fleetwatch("doctor", "--json"), "logout", "warn")

    host = f"{lab.ssh_user}@{vm.private_address}:{lab.ssh_port}"
    result = await fleetwatch("check", host, "--key", str(lab.ssh_key))
    assert cure in result.out
    assert result.code == 0
