"""A fault of the controller is not the machine's. Against real OpenSSH."""

import socket
import threading

import pytest

from tests.ssh.reports import codes, message


async def test_an_address_with_no_route_is_our_fault(probe):
    report = await probe("127.255.255.255")  # TCP has no route to loopback's broadcast address
    assert codes(report) == ["ssh.config"]
    assert "network is unreachable" in message(report)


@pytest.mark.parametrize("hangs", [False, True])
async def test_a_resolver_that_fails_is_our_fault(probe, monkeypatch, hangs):
    released = threading.Event()

    def resolver(*_):
        released.wait(None if hangs else 0)
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    try:
        report = await probe("localhost", connect_timeout="200ms")
    finally:
        released.set()
    assert codes(report) == ["ssh.config"]
    assert "DNS" in message(report)


async def test_an_agent_that_hangs_is_our_fault(probe, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    monkeypatch.setenv("SSH_AUTH_SOCK", "agent")
    with socket.create_server("agent", family=socket.AF_UNIX):
        report = await probe(key=None, connect_timeout="2s")
    assert codes(report) == ["ssh.config"]
    assert "SSH agent" in message(report)
