"""What `service install` plans, and the move of a state. `make test-systemd` runs the whole."""

import os
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from fleetwatch.clouds import load_config
from fleetwatch.services.doctor.host import check_service
from fleetwatch.services.read_only import open_store_or_empty
from fleetwatch.services.service.install import describe
from fleetwatch.services.service.plan import make_plan
from fleetwatch.services.service.units import Service
from fleetwatch.store import earlier_state, moving
from fleetwatch.store.database import LeaseHeld, StoreError
from fleetwatch.store.sqlite import Sqlite
from fleetwatch.util.users import mentions_sudo

CONFIG = """\
# mine
state_dir = "kept"
ssh.key = "a/id"

[[fleet]]
name = "rack"
cloud = "static"
hosts = ["127.0.0.1:1"]
on_event = "sudo true"
cordon = "./cordon"
uncordon = "ssh head sudo true"
ssh = { key = "b/id" }  # another

[[fleet]]
name = "tiles"
cloud = "ec2"
region = "us-east-1"
all = true
"""
HOLD = "INSERT INTO holds VALUES ('rack', ?, '{}')"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "my 100% config"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
    monkeypatch.setenv("AZURE_CLIENT_SECRET", "of no fleet here")
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "id").write_text(name)
    (tmp_path / "fleetwatch.toml").write_text(CONFIG)
    return tmp_path / "fleetwatch.toml"


def plan_for(file, *, for_user, on_timer=False):
    return make_plan(Service(for_user=for_user, on_timer=on_timer), file, load_config(file))


def contents(plan):
    return {str(file.path): file.content.decode() for file in plan.files}


async def holds(folder):
    with closing(Sqlite.open(folder, create=False)) as database:
        return await database.run(lambda db: db.execute("SELECT machine_id FROM holds").fetchall())


@pytest.fixture
async def old(tmp_path):
    with closing(Sqlite.open(tmp_path / "old.state")) as database:
        await database.run(lambda db: db.execute(HOLD, ("gpu1",)))
    (tmp_path / "old.state/events.jsonl").write_text("log\n")
    return tmp_path / "old.state"


def move(old):
    new = old.with_name("new")
    moving.move(old, new, old / "events.jsonl", Path("/etc/fleetwatch/config.toml"))
    return new


def test_a_system_service_gets_a_copy_of_each_key_and_the_comments_stay(file):
    files = contents(plan_for(file, for_user=False))
    text = files["/etc/fleetwatch/config.toml"]
    config = tomllib.loads(text)
    assert config["state_dir"] == "/var/lib/fleetwatch"
    assert (files[config["ssh"]["key"]], files[config["fleet"][0]["ssh"]["key"]]) == ("a", "b")
    assert "# mine" in text
    assert "# another" in text


def test_a_user_service_keeps_its_keys_and_gets_only_its_clouds_variables(file):
    plan = plan_for(file, for_user=True)
    files = contents(plan)
    config = tomllib.loads(files[str(plan.service.config_file)])
    assert config["ssh"]["key"] == str(file.parent / "a/id")
    assert "AWS_SECRET_ACCESS_KEY='hush'" in files[str(plan.service.env_file)]
    assert "AZURE" not in files[str(plan.service.env_file)]
    assert 'my 100%% config/fleetwatch/config.toml"' in plan.unit_text


def test_the_description_has_the_units_and_no_secret(file):
    text = "\n".join(describe(plan_for(file, for_user=True, on_timer=True)))
    assert "OnUnitInactiveSec" in text
    assert f"ExecStart={sys.executable}" in text
    assert "hush" not in text


def test_another_config_or_state_is_in_the_way_but_the_same_config_is_not(file):
    Sqlite.open(file.with_name("kept")).close()
    plan = plan_for(file, for_user=True)
    target = plan.service.config_file
    target.parent.mkdir(parents=True)
    target.write_text(contents(plan)[str(target)])
    assert list(plan.conflicts()) == []
    target.write_text("edited")
    Sqlite.open(plan.state_dir).close()
    assert len(list(plan.conflicts())) == 2


async def test_a_moved_state_keeps_its_holds_and_the_old_one_is_closed(old):
    with closing(Sqlite.open(old)) as already_open:
        await already_open.run(lambda db: db.execute(HOLD, ("gpu2",)))  # only in the WAL
        new = move(old)
        with pytest.raises(StoreError, match="has moved"):
            await already_open.run(lambda db: db.execute(HOLD, ("gpu3",)))
    assert await holds(new) == [("gpu1",), ("gpu2",)]
    assert (new / "events.jsonl").read_text() == "log\n"
    with pytest.raises(StoreError, match="--config /etc/fleetwatch"):
        Sqlite.open(old)


async def test_a_state_in_use_is_not_moved(old):
    with closing(Sqlite.open(old)) as daemon:
        await daemon.leases.acquire("rack", "run")
        with pytest.raises(LeaseHeld):
            move(old)
    assert await holds(old) == [("gpu1",)]


async def test_a_move_that_fails_leaves_the_old_state_open(old):
    old.with_name("new").write_text("not a folder")
    with pytest.raises(StoreError, match="Nothing was lost"):
        move(old)
    assert await holds(old) == [("gpu1",)]


async def test_a_move_that_died_is_finished_by_the_next(old):
    new = move(old)
    (new / "state.db").rename(new / "state.db.new")
    assert not moving.is_moved(old, new)
    assert await holds(move(old)) == [("gpu1",)]


async def test_a_config_that_had_no_state_cannot_begin_one_beside_the_service(file):
    plan = plan_for(file, for_user=True)
    moving.close_unused(plan.config.state_dir, plan.state_dir, plan.service.config_file)
    with pytest.raises(StoreError, match="has moved"):
        Sqlite.open(plan.config.state_dir)
    with pytest.raises(StoreError, match="has moved"):
        await open_store_or_empty(plan.config)
    assert list(plan_for(file, for_user=True).conflicts()) == []


def test_a_state_is_not_moved_into_a_folder_that_was_closed(file):
    Sqlite.open(file.with_name("kept")).close()
    plan = plan_for(file, for_user=True)
    moving.close_unused(plan.state_dir, Path("/var/lib/fleetwatch"), Path("/etc/config.toml"))
    (conflict,) = plan.conflicts()
    assert "was closed" in conflict


async def test_a_state_of_the_same_fleet_is_not_left_behind(file, old, monkeypatch):
    monkeypatch.chdir(file.parent)
    with pytest.raises(StoreError, match=r"old\.state has one for the fleet rack"):
        earlier_state.refuse_to_leave_behind(load_config(file))
    move(old)
    earlier_state.refuse_to_leave_behind(load_config(file))


async def test_what_root_makes_in_a_state_folder_is_its_owners(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    folder = tmp_path / "state"
    folder.mkdir()
    os.chown(folder, 4321, 4321)
    with closing(Sqlite.open(folder)) as database:
        await database.leases.acquire("rack", "sweep")
        assert {path.stat().st_uid for path in folder.iterdir()} == {4321}


def test_doctor_names_the_commands_that_would_fail_in_a_service(file):
    config = load_config(file)
    said = " | ".join(check.message for check in check_service(file, config, config.fleet))
    assert "on_event of rack uses sudo" in said
    assert "would not find ./cordon" in said
    assert "uncordon" not in said
    assert not mentions_sudo("cat /etc/sudoers pseudo")


@pytest.mark.slow
def test_a_command_that_fails_where_sudo_is_forbidden_says_why():
    code = (
        "from fleetwatch.util.users import sudo_note as note; "
        "print(note(1, 'sudo x', ''), note(1, './x', 'sudo: no'), note(0, 'sudo x', ''), "
        "note(1, 'false', ''))"
    )
    said = subprocess.check_output(["setpriv", "--no-new-privs", sys.executable, "-c", code])
    assert said.count(b"allow-sudo.conf") == 2
