import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from aiohttp import web

from fleetwatch.clouds import load_config
from fleetwatch.lab.gateway import serve
from fleetwatch.services.doctor import host
from fleetwatch.services.doctor.host import check_listen, check_notifications, check_service
from tests.support.postgres import query

SUDO = """#!/bin/sh
echo "$*" >>"$HOME/sudo.log"
case "$*" in
"-n -l -l -- systemctl stop worker") echo /usr/bin/systemctl stop worker ;;
"-n -l") printf 'User lab may run:\\n    (root) NOPASSWD: /usr/bin/systemctl stop worker\\n' ;;
*) exit 1 ;;
esac
"""
STATIC = '[[fleet]]\nname = "rack"\ncloud = "static"\nhosts = ["127.0.0.1"]\n'


def said(result, topic, status):
    return " | ".join(
        f"{each['message']} => {each['cure']}"
        for each in result.json["checks"]
        if (each["check"], each["status"]) == (topic, status)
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
        "has 11 rights that repairing needs",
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
    assert {each["fleet"] for each in whole.json["checks"]} == {"tiles", None}


async def test_each_fault_of_a_guest_comes_with_its_cure(lab, fleetwatch):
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
    assert "driverless: it should have a GPU" in said(result, "nvidia-smi", "fail")
    assert "blind: its kernel log cannot be read => add" in said(result, "kernel log", "warn")
    assert "on 4 machines" in said(result, "kernel log", "ok")
    assert said(result, "health", "warn").startswith("sick: ")
    assert "`systemctl stop worker` on 1 machine" in said(result, "sudo", "ok")
    assert "a password is required => put this in /etc/sudoers.d" in said(result, "sudo", "fail")
    assert "ready has a sudo" in said(result, "sudo", "unchecked")
    asked = (lab.sysroot("fine") / "home/sudo.log").read_text().splitlines()
    assert asked == ["-n -l -l -- systemctl stop worker", "-n -l"]
    assert "fleeting can be rebooted, but not moved" in said(result, "repairs", "warn")
    assert "allow_replace = true" in said(result, "repairs", "warn")
    assert all(each["cure"] for each in result.json["checks"] if each["status"] == "fail")


async def test_selectors_rights_and_pinned_keys(lab, fleetwatch, monkeypatch):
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

    def another(**keys):
        return "\n[[fleet]]" + lab.config(mode="observe", **keys).partition("[[fleet]]")[2]

    rivals = another(name="rival", names=["n*"]) + another(name="empty", names=["typo-*"])
    fleetwatch.configure(lab.config(mode="observe") + rivals)
    repairing = await fleetwatch("doctor", "--for-repair", "--json")
    assert "virtualMachines/deallocate/action on tiles-rg" in said(repairing, "rights", "fail")
    assert "the fleet rival also selects new" in said(repairing, "selector", "fail")
    assert "it selects no machine" in said(repairing, "selector", "fail")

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
            f'\n[[notify]]\nname = "{it}"\nurl = "{url}/{it}-secret"\n' for it in ("good", "bad")
        )
        fleetwatch.configure(lab.config() + "".join(tables))
        quiet = await fleetwatch("doctor", "--json")
        assert (quiet.code, received) == (0, [])
        assert "no machine is running" in said(quiet, "ssh", "unchecked")
        sent = await fleetwatch("doctor", "--json", "--notify")
    assert (sent.code, sorted(received)) == (1, ["/bad-secret", "/good-secret"])
    assert said(sent, "notify", "ok").startswith("good took")
    assert said(sent, "notify", "fail").startswith("bad: ")
    assert "-secret" not in sent.out


async def test_the_state_is_judged_and_left_as_it_was(fleetwatch, postgres_url):
    async def judged(top=""):
        fleetwatch.configure(top + STATIC)
        config = load_config(fleetwatch.config)
        check, copy = await host.check_store(config)
        copy.close()
        return {
            each.topic: each for each in (*host.check_files(config), check) if each.status == "fail"
        }

    assert not await judged(f'store = "{postgres_url}"\n')
    assert query(postgres_url, "SELECT 1 FROM pg_tables WHERE tablename = 'counters'") == []
    joint = "&" if "?" in postgres_url else "?"
    read_only = f"{postgres_url}{joint}options=-crole%3Dpg_monitor"
    assert "cannot be written" in (await judged(f'store = "{read_only}"\n'))["store"].message

    fleetwatch.state.write_text("in the way")
    assert set(await judged()) == {"state folder", "event log"}
    fleetwatch.state.unlink()
    fleetwatch.state.mkdir()
    (fleetwatch.state / "state.db").write_text("no database" * 100)
    [broken] = (await judged()).values()
    assert (broken.topic, broken.code, "backup" in broken.hint) == ("store", 3, True)
    assert os.listdir(fleetwatch.state) == ["state.db"]
    assert "is empty, but" in (await judged(f'store = "{postgres_url}"\n'))["store"].message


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
    cures = " ".join(each["cure"] or "" for each in json.loads(result.stdout)["checks"])
    assert result.returncode == 2
    assert "'fleetwatch[batch]'" in cures
    assert "'fleetwatch[postgres]'" in cures


def test_what_a_service_would_lack(tmp_path, monkeypatch):
    home, file = Path.home(), tmp_path / "fleetwatch/config.toml"
    for path, text in {
        home / ".azure/azureProfile.json": '\ufeff{"subscriptions": [{"id": "1"}]}',
        home / ".aws/config": "[profile lab]\nsso_session = work\n",
        home / "id": "",
        file: '[[fleet]]\nname = "a"\ncloud = "azure"\nsubscription = "1"\nall = true\n'
        '[[fleet]]\nname = "b"\ncloud = "ec2"\nregion = "us-east-1"\nall = true\n'
        'profile = "lab"\nssh.key = "~/id"\n',
    }.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    monkeypatch.setenv("SSH_AUTH_SOCK", str(tmp_path / "agent"))

    def lacks():
        config = load_config(file)
        return " | ".join(each.message for each in check_service(file, config, config.fleet))

    for expected in ("`az login`", "SSO session", "SSH agent", "in a home folder"):
        assert expected in lacks()
    monkeypatch.setenv("AZURE_CLIENT_SECRET", "x")
    assert "AZURE_* variables" in lacks()
    file.with_name("env").write_text("AZURE_CLIENT_SECRET='x'\nSSH_AUTH_SOCK=/run/agent\n")
    assert not any(words in lacks() for words in ("AZURE", "az login", "agent"))


async def test_what_would_stop_the_daemon_or_leave_it_unheard(fleetwatch, monkeypatch):
    monkeypatch.delenv("FLEETWATCH_TOKEN", raising=False)
    monkeypatch.setenv("FLEETWATCH_HEARTBEAT_URL", "http://127.0.0.1:1/")
    channel = '[[notify]]\nurl = "http://127.0.0.1:1/"\nevents = ["job.done"]\n'
    fleetwatch.configure(f'listen = "0.0.0.0:9713"\n{STATIC}{channel}')
    config = load_config(fleetwatch.config)
    [check] = check_listen(config)
    assert (check.status, check.code, "needs a token" in check.message) == ("fail", 2, True)
    *_, unheard = await check_notifications(config, send=False)
    assert (unheard.status, "of rack" in unheard.message) == ("warn", True)

    monkeypatch.setenv("FLEETWATCH_TOKEN", "0123456789abcdef")
    assert [each.status for each in check_listen(config)] == ["note"]
    lacks = check_service(fleetwatch.config, config, config.fleet)[-1].message
    assert lacks.endswith("FLEETWATCH_HEARTBEAT_URL, FLEETWATCH_TOKEN")
