"""Which tests `make quick` leaves out, and which `make test` begins with."""

import pytest

# Each starts a real process or server. A fixture that is built on one of them needs no entry.
SLOW_FIXTURES = {
    "bastion",
    "browser",
    "fleetwatch",
    "guest",
    "lab",
    "moto",
    "postgres",
    "promtool",
    "receiver",
    "replay",
    "sshd",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: needs a real process, a server or a long wait")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    # Those marked by hand go first, so that no worker begins a long test as the others finish.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
