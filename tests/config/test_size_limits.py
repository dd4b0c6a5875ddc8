"""Input past a stated limit is refused, and input at real sizes is not."""

import pytest

from fleetwatch.clouds import load_config
from fleetwatch.config.hosts import expand_hosts, read_host_file
from fleetwatch.config.source import ConfigError


def fleet(hosts, name="rack"):
    return f'[[fleet]]\nname = "{name}"\ncloud = "static"\nhosts = {hosts!r}\n'


def unknown_keys(count):
    return "".join(f"key{number} = 1\n" for number in range(count)) + fleet("a")


TOO_MUCH = {
    "ranges": (fleet([f"r{n}n[1-9999]" for n in range(3000)]), "more than 50,000 hosts"),
    "repeats": (fleet(["n[1-9999]"] * 3000), "more than 50,000 hosts"),
    "fleets": ("".join(fleet("n[1-9999]", n) for n in range(3000)), "more than 50,000 hosts"),
    "brackets": (fleet("n" + "[1-9999]" * 50_000), "more than 50,000 hosts"),
    "one fleet": (fleet(["a[1-9999]", "b[1-9999]"]), "more than 10,000 hosts"),
    "long host": (fleet("n" * 50_000 + "[1-9999]"), "over 400 characters"),
    "keys": (unknown_keys(60_000), "more than 20,000 keys"),
    "values": (f"x = {[1] * 100_001}", "more than 100,000 values"),
    "bytes": ("#" * (2 << 20) + "\n", "over 2 MB"),
    "digits": (f"{fleet('a')}size = {'9' * 5000}", "more than 18 digits"),
    "hexadecimal": (f"{fleet('a')}size = 0x{'f' * 5000}", "more than 18 digits"),
    "port": (fleet("a:" + "9" * 300), "is not a host"),
    "spaces": (f"x = '''\n{' ' * 100_000}\n'''", "is not a setting"),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_a_config_past_a_limit_is_refused(tmp_path, case):
    text, words = TOO_MUCH[case]
    (tmp_path / "f.toml").write_text(text)
    with pytest.raises(ConfigError, match=words):
        load_config(tmp_path / "f.toml")


def test_only_the_first_hundred_mistakes_are_shown(tmp_path):
    (tmp_path / "f.toml").write_text(unknown_keys(19_000))
    with pytest.raises(ConfigError) as raised:
        load_config(tmp_path / "f.toml")
    *mistakes, last = str(raised.value).splitlines()
    assert len(mistakes) == 100
    assert "more mistakes than these 100" in last


def test_five_full_fleets_are_within_the_limits(tmp_path):
    listed = [f"node-{number}.cluster.example.com" for number in range(10_000)]
    fleets = [fleet(listed), *(fleet(f"r{n}n[1-10000]", n) for n in range(4))]
    (tmp_path / "f.toml").write_text("".join(fleets))
    assert [len(fleet.hosts) for fleet in load_config(tmp_path / "f.toml").fleet] == [10_000] * 5


def test_a_host_file_may_repeat_a_host_for_each_core():
    lines = "".join(f"n{number}\n" * 96 for number in range(1000))
    assert read_host_file(lines.encode()) == expand_hosts("n[0-999]")


def test_a_host_file_of_overlapping_ranges_is_refused():
    lines = "".join(f"n[{first}-9999]\n" for first in range(1, 3000))
    with pytest.raises(ValueError, match="more than 10,000 hosts"):
        read_host_file(lines.encode())
