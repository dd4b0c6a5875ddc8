"""`doctor`, against the lab."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from aiohttp import web

from fleetwatch.lab.gateway import serve

SUDO = """#!/bin/sh
echo "$*" >>"$HOME/sudo.log"
case "$*" in
"-n -l -l -- systemctl stop worker") echo /usr/bin/systemctl stop worker ;;
"-n -l") printf 'User lab may run:\\n    (root) NOPASSWD: /usr/bin/systemctl stop worker\\n' ;;
*) exit 1 ;;
esac
"""


def said(result, topic, status):
    """The checks of this topic and status, each as "message => hint"."""
    return " | ".join(
        f"{check['message']} => {check['cure']}"
        for check in result.json["checks"]
        if (check["check"], check["status"]) == (topic, status)
    )


async def test_a_sound_set_up_passes_and_nothing_is_changed(lab, fleetwatch):
    for number in range(6):
        await lab.add(f"a10-{number}")
    await lab.add("g5", "ec2")
    lab.batch.add_job("solver", nodes=1)
    mine = 'drain = "touch ran"\ncheck = [{ name = "mine", command = "touch $HOME/ran" }]\n'
    fleetwatch.configure(lab.config().replace("[[fleet]]\n", f"[[fleet]]\n{mine}", 1))

    result = await fleetwatch("doctor")
    assert result.code == 0, result.out
    words = " ".join(result.out.split())
    for expected in (
        "has 12 permissions for repairing",
        "logged in to 5 of 5 machines tried; --all tries all 6",
        "reports 5 GPUs on 5 machines",
        "wipes the temporary disk",
        "wipes the instance store (250 GB on g5.xlarge), and changes the public address of g5",
        "not checked: kms:CreateGrant",
        "are left to Batch",
        "a service or cron would lack the AZURE_* variables",
    ):
        assert expected in words
    assert max(len(line) for line in result.out.splitlines() if "/" not in line) <= 80
    assert not lab.actions
    assert not fleetwatch.state.exists()
    assert not list(Path.home().iterdir())
    assert not any((lab.sysroot(name) / "home/ran").exists() for name in lab.vms)

    whole = await fleetwatch("doctor", "--all", "--fleet", "tiles", "--json")
    assert "logged in to 6 of 6 machines" in said(whole, "ssh", "ok")
    assert {check["fleet"] for check in whole.json["checks"]} == {"tiles", None}


async def test_each_fault_of_a_guest_comes_with_its_hint(lab, fleetwatch):
    for name in ("fine", "driverless", "blind", "sick"):
        await lab.add(name)
    await lab.add("fleeting", ephemeral=True)
    (lab.sysroot("driverless") / "bin/nvidia-smi").unlink()
    (lab.sysroot("blind") / "bin/dmesg").write_text("#!/bin/sh\nexit 1\n")
    (lab.sysroot("fine") / "bin/sudo").write_text(SUDO)
    lab.break_gpu("sick")
    hooks = {"drain": "sudo -n systemctl stop worker", "ready": "sudo -n $HOME/start"}
    fleetwatch.configure(lab.config(**hooks))

    result = await fleetwatch("doctor", "--json")
    assert result.code == result.json["exit_code"] == 1
    for topic, status, words in (
        ("nvidia-smi", "fail", "driverless: it should have a GPU"),
        ("kernel log", "warn", "blind: its kernel log cannot be read => add"),
        ("kernel log", "ok", "on 4 machines"),
        ("sudo", "ok", "`systemctl stop worker` on 1 machine"),
        ("sudo", "fail", "a password is required => put this in /etc/sudoers.d"),
        ("sudo", "unchecked", "ready has a sudo"),
        ("repairs", "warn", "fleeting can be rebooted, but not moved"),
        ("repairs", "warn", "allow_replace = true"),
    ):
        assert words in said(result, topic, status)
    assert said(result, "health", "warn").startswith("sick: ")
    asked = (lab.sysroot("fine") / "home/sudo.log").read_text().splitlines()
    assert asked == ["-n -l -l -- systemctl stop worker", "-n -l"]
    assert all(check["cure"] for check in result.json["checks"] if check["status"] == "fail")


async def test_an_observing_fleet_is_judged_by_its_pinned_keys_and_pins_no_more(lab, fleetwatch):
    await lab.add("old")
    await lab.add("fleeting", ephemeral=True)
    fleetwatch.configure(lab.config(mode="observe", allow_replace=True))
    await fleetwatch("sweep")
    await lab.reimage("old")
    await lab.add("new")
    lab.deny("deallocate", "Microsoft.Insights")

    observing = await fleetwatch("doctor", "--json")
    assert not said(observing, "rights", "fail")
    assert "an eviction cannot be told from a person's stop" in said(observing, "rights", "warn")
    assert "old: its host key has changed" in said(observing, "ssh", "fail")
    assert "may destroy the OS disk of fleeting" in said(observing, "a move", "warn")
    with closing(sqlite3.connect(fleetwatch.state / "state.db")) as db:
        assert db.execute("SELECT count(*) FROM host_keys").fetchone() == (2,)


async def test_for_repair_fails_a_denied_right_and_selectors_that_overlap_or_miss(lab, fleetwatch):
    await lab.add("old")
    await lab.add("new")
    lab.deny("deallocate", "Microsoft.Insights")

    def another(**keys):
        return "\n[[fleet]]" + lab.config(mode="observe", **keys).partition("[[fleet]]")[2]

    rivals = another(name="rival", names=["n*"]) + another(name="empty", names=["typo-*"])
    fleetwatch.configure(lab.config(mode="observe") + rivals)
    repairing = await fleetwatch("doctor", "--for-repair", "--json")
    assert "virtualMachines/deallocate/action on tiles-rg" in said(repairing, "rights", "fail")
    assert "the fleet rival also selects new" in said(repairing, "selector", "fail")
    assert "it selects no machine" in said(repairing, "selector", "fail")


async def test_refused_credentials_exit_3_and_are_not_shown(lab, fleetwatch, monkeypatch):
    await lab.add("a")
    fleetwatch.configure(lab.config(mode="observe"))
    monkeypatch.setenv("AZURE_CLIENT_SECRET", "mistyped-secret")
    refused = await fleetwatch("doctor", "--json")
    assert refused.code == 3
    assert "=> run `az login`" in said(refused, "credentials", "fail")
    assert said(refused, "the rest", "unchecked")
    assert "mistyped-secret" not in refused.out


async def test_a_notification_is_sent_only_on_request(lab, fleetwatch):
    await lab.add("off", running=False)
    received = []

    async def hook(request):
        received.append(request.path)
        return web.Response(status=200 if request.path == "/good-secret" else 404)

    async with serve(hook) as url:
        tables = (
            f'\n[[notify]]\nname = "{name}"\nurl = "{url}/{name}-secret"\n'
            for name in ("good", "bad")
        )
        fleetwatch.configure(lab.config() + "".join(tables))
        quiet = await fleetwatch("doctor", "--json")
        assert quiet.code == 0, quiet.out + quiet.err
        assert received == []
        assert "no machine is running" in said(quiet, "ssh", "unchecked")
        sent = await fleetwatch("doctor", "--json", "--notify")
    assert sent.code == 1, sent.out + sent.err
    assert sorted(received) == ["/bad-secret", "/good-secret"]
    assert said(sent, "notify", "ok").startswith("good took")
    assert said(sent, "notify", "fail").startswith("bad: ")
    assert "-secret" not in sent.out


def test_a_missing_extra_is_named(fleetwatch):
    fleetwatch.configure(
        'store = "postgresql://127.0.0.1/none"\n[[fleet]]\nname = "mpi"\ncloud = "azure-batch"\n'
        'account_url = "https://127.0.0.1"\nall = true\n'
    )
    script = (
        "import sys; sys.modules |= {'psycopg': None, 'azure.batch': None}; "
        "from fleetwatch.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "doctor", "--json"]
    result = subprocess.run(command, cwd=fleetwatch.folder, capture_output=True)
    hints = " ".join(check["cure"] or "" for check in json.loads(result.stdout)["checks"])
    assert result.returncode == 2
    assert "'fleetwatch[batch]'" in hints
    assert "'fleetwatch[postgres]'" in hints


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


async def test_doctor_and_check_give_the_hint_for_remove_ipc(lab, fleetwatch):
    vm = await lab.add("a")
    lab.share_memory("a")
    fleetwatch.configure(lab.config())
    hint = "run `sudo loginctl enable-linger lab`"
    assert f"=> {hint}" in said(await fleetwatch("doctor", "--json"), "logout", "warn")

    host = f"{lab.ssh_user}@{vm.private_address}:{lab.ssh_port}"
    result = await fleetwatch("check", host, "--key", str(lab.ssh_key))
    assert hint in result.out
    assert result.code == 0
