import gc
import os

import pytest
from hypothesis import settings

pytest_plugins = [
    "tests.support.captures",
    "tests.support.cleanup",
    "tests.support.command",
    "tests.support.lab",
    "tests.support.postgres",
    "tests.support.selection",
    "tests.support.slurm",
    "tests.support.sshd",
]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

_OUTSIDE = ("AZURE_", "AWS_", "FLEETWATCH_CONFIG", "XDG_", "SSH_AUTH_SOCK", "NOTIFY_SOCKET")

gc.set_threshold(50_000)  # or each worker spends seconds looking for cycles in its imports


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path_factory):
    """No test sees the developer's credentials or CAs, or lets an SDK seek a metadata service."""
    for name in list(os.environ):
        if name.startswith(_OUTSIDE) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)  # each process would parse them all, twice
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nA skipped test fails CI.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
