import pytest

from fleetwatch.lab.base import toml_table


@pytest.fixture
def configure(lab, fleetwatch):
    """Write a config for the lab, with one job named "llm"."""

    def configure(command, mode="repair", interval="30s", **keys):
        fleet = "train" if any(vm.cloud == "ec2" for vm in lab.vms.values()) else "tiles"
        job = toml_table("[[job]]", {"name": "llm", "fleet": fleet, "command": command, **keys})
        fleetwatch.configure(lab.config(mode, interval) + job)

    return configure


@pytest.fixture(autouse=True)
def _no_contained_bug(caplog):
    """The engine contains a task's error and carries on, which must not let a test pass."""
    yield
    assert [
        record.message for record in caplog.get_records("call") if "a bug" in record.message
    ] == []
