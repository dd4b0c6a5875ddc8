"""Hosts share one run of `ssh -G` only where the real `ssh` treats them alike."""

import pytest

from fleetwatch.ssh.config_sections import group_of
from fleetwatch.ssh.ssh_config import read_ssh_config

HOSTS = ["gpu1", "gpu2", "GPU3", "gpu10", "gpu-spare", "127.0.0.1", "127.0.0.2", "i-0a", "i-0b"]
CONFIGS = {
    "no sections": "User a\nPort 2200\n",
    "patterns": "Host gpu? !gpu2\n  User a\nhost=127.*\n  Port 2200\nHost *\n  User b\n",
    "a proxy": "Host i-*\n  ProxyCommand nc %h %p\n  IdentityFile ~/.ssh/%h\n",
    "a host name": "Host gpu*\n  Hostname gpu1\n",
    "a token": "Host gpu*\n  Hostname %h.example\nHost i-*\n  UserKnownHostsFile /k/%h\n",
    "quotes": 'Host "gpu1"\n  User a\n"Host" gpu2\n  User b\n',
    "a match": "Match host gpu2\n  User a\n",
}


@pytest.mark.parametrize("case", CONFIGS)
def test_each_host_gets_what_ssh_gives_it_alone(tmp_path, monkeypatch, case):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir(exist_ok=True)

    def read_all(text):
        (tmp_path / ".ssh/config").write_text(text)
        found = (read_ssh_config(host, None, None, 60) for host in HOSTS)
        return [
            (one.host, one.port, one.user, one.proxy_command, one.known_hosts_files)
            for one in found
        ]

    one_by_one = CONFIGS[case] + "Match all\n"
    assert read_all(CONFIGS[case]) == read_all(one_by_one)


def test_a_fleet_is_one_group_beside_other_hosts_sections():
    config = "Host github\n  Hostname example.com\n" + CONFIGS["a proxy"]
    assert group_of("i-0a", config) == group_of("i-0b", config) is not None
    assert group_of("i-0a", config) != group_of("gpu1", config)
