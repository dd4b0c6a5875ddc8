"""`doctor`'s checks of this host."""

import os
from pathlib import Path

import pytest

from fleetwatch.clouds import load_config
from fleetwatch.services.doctor.host import (
    check_files,
    check_listen,
    check_notifications,
    check_service,
    check_store,
)
from tests.support.postgres import query

STATIC = '[[fleet]]\nname = "rack"\ncloud = "static"\nhosts = ["127.0.0.1"]\n'


@pytest.fixture
def configure(tmp_path):
    """Gives the config of one static fleet, with this text above and below it."""

    def load(above="", below=""):
        (tmp_path / "fleetwatch.toml").write_text(above + STATIC + below)
        return load_config(tmp_path / "fleetwatch.toml")

    return load


async def failures(config):
    """The checks of the files and the store that fail, by topic."""
    of_the_store, copy = await check_store(config)
    copy.close()
    checks = (*check_files(config), of_the_store)
    return {check.topic: check for check in checks if check.status == "fail"}


async def test_an_empty_database_passes_and_is_left_empty(configure, postgres_url):
    assert not await failures(configure(f'store = "{postgres_url}"\n'))
    assert query(postgres_url, "SELECT 1 FROM pg_tables WHERE tablename = 'counters'") == []


async def test_a_database_that_cannot_be_written_fails(configure, postgres_url):
    joint = "&" if "?" in postgres_url else "?"
    config = configure(f'store = "{postgres_url}{joint}options=-crole%3Dpg_monitor"\n')
    check = (await failures(config))["store"]
    assert check.message.endswith("cannot be written")
    assert check.hint == "Make this user the database's owner."


async def test_an_empty_database_fails_beside_a_sqlite_state(configure, postgres_url):
    config = configure(f'store = "{postgres_url}"\n')
    config.state_dir.mkdir()
    (config.state_dir / "state.db").write_text("no database" * 100)
    assert "is empty, but" in (await failures(config))["store"].message


async def test_a_file_in_place_of_the_state_folder_fails(configure):
    config = configure()
    config.state_dir.write_text("in the way")
    assert set(await failures(config)) == {"state folder", "event log"}


async def test_a_damaged_state_fails_and_is_left_as_it_was(configure):
    config = configure()
    config.state_dir.mkdir()
    (config.state_dir / "state.db").write_text("no database" * 100)
    [check] = (await failures(config)).values()
    assert check.topic == "store"
    assert check.code == 3
    assert "backup" in check.hint
    assert os.listdir(config.state_dir) == ["state.db"]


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
        return " | ".join(check.message for check in check_service(file, config, config.fleet))

    for expected in ("`az login`", "SSO session", "SSH agent", "in a home folder"):
        assert expected in lacks()
    monkeypatch.setenv("AZURE_CLIENT_SECRET", "x")
    assert "AZURE_* variables" in lacks()
    file.with_name("env").write_text("AZURE_CLIENT_SECRET='x'\nSSH_AUTH_SOCK=/run/agent\n")
    assert not any(words in lacks() for words in ("AZURE", "az login", "agent"))


def test_listening_to_the_network_needs_a_token(configure, monkeypatch):
    monkeypatch.delenv("FLEETWATCH_TOKEN", raising=False)
    config = configure('listen = "0.0.0.0:9713"\n')
    [check] = check_listen(config)
    assert check.status == "fail"
    assert check.code == 2
    assert "needs a token" in check.message

    monkeypatch.setenv("FLEETWATCH_TOKEN", "0123456789abcdef")
    assert [check.status for check in check_listen(config)] == ["note"]


async def test_a_fleet_whose_owed_starts_reach_no_channel_is_named(configure):
    config = configure(below='[[notify]]\nurl = "http://127.0.0.1:1/"\nevents = ["job.done"]\n')
    *_, check = await check_notifications(config, send=False)
    assert check.status == "warn"
    assert "of rack" in check.message


def test_a_service_would_lack_the_variables_of_this_shell(configure, tmp_path, monkeypatch):
    monkeypatch.setenv("FLEETWATCH_HEARTBEAT_URL", "http://127.0.0.1:1/")
    monkeypatch.setenv("FLEETWATCH_TOKEN", "0123456789abcdef")
    config = configure('listen = "0.0.0.0:9713"\n')
    *_, check = check_service(tmp_path / "fleetwatch.toml", config, config.fleet)
    assert check.message.endswith("FLEETWATCH_HEARTBEAT_URL, FLEETWATCH_TOKEN")
