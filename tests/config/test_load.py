# ruff: noqa: E501
import re
from pathlib import Path

import pytest

from fleetwatch.clouds import load_config, providers
from fleetwatch.config import source
from fleetwatch.config.load import default_state_dir, tables_in
from fleetwatch.config.settings import Config
from fleetwatch.config.source import ConfigError
from fleetwatch.config.values import Endpoint, parse_duration, parse_host

EXAMPLE = Path(__file__).parents[2] / "config.example.toml"
FLEET = '[[fleet]]\nname = "rack"\ncloud = "static"\nhosts = ["gpu1"]\n'
EC2 = '[[fleet]]\nname = "t"\ncloud = "ec2"\nregion = "us-east-1"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "f.toml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "f.toml")

    return read


def test_the_example_loads_and_only_observes():
    assert {fleet.mode for fleet in load_config(EXAMPLE).fleet} == {"observe"}


def test_the_example_shows_every_key():
    shown = set(re.findall(r"^(?:# )?\[*(?:\w+\.)*(\w+)(?: = |\]+$)", EXAMPLE.read_text(), re.M))
    tables = [Config, *(provider.fleet_class for provider in providers().values())]
    for table in tables:
        tables += [
            inner for field in table.model_fields.values() for inner in tables_in(field.annotation)
        ]
    shown -= {"79", "fails_fast"}  # finding codes, under [rules]
    assert shown == {key for table in tables for key in table.model_fields}


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('intervall = "5s"\n' + FLEET, ':1: intervall = "5s" is not a setting; did you mean "interval"'),
        ("interval = 30\n" + FLEET, ":1: interval = 30 is not a duration"),
        ('interval = "0s"\n' + FLEET, "longer than zero"),
        ("interval = 30s\n" + FLEET, "durations in quotes"),
        ('[ssh]\nport = "22"\n' + FLEET, ':2: ssh.port = "22" must be a whole number'),
        ('[ssh]\nkey = "absent"\n' + FLEET, ':2: ssh.key = "absent" cannot be read'),
        ('[ssh]\nkey = "C:\\Users\\me"\n' + FLEET, "forward slashes"),
        ("[ssh]\nuser = \u201cme\u201d\n" + FLEET, "curly quotes"),
        ('[ssh]\ninterval = "5s"\n' + FLEET, "put it at the top of the file"),
        ('[ssh]\nallowed_networks = ["10.1/16"]\n' + FLEET, "is not a network"),
        ("[ssh]\nallowed_networks = []\n" + FLEET, "is empty"),
        ('mode = "repair"\n' + FLEET, "put it in a [[fleet]]"),
        (FLEET + 'mode = "Repair"\n', ':5: fleet.mode = "Repair" is not one of'),
        (FLEET + '[fleet.ssh]\nusr = "me"\n', ':6: fleet.ssh.usr = "me" is not a setting; did you mean "user"'),
        (FLEET + FLEET, ':6: fleet.name = "rack" is taken'),
        (FLEET.replace("static", "azur"), 'did you mean "azure"'),
        (FLEET.replace("gpu1", "-oProxyCommand=x"), "is not a host"),
        (FLEET.replace("[[fleet]]", "[fleet]"), "must be headed [[fleet]]"),
        (EC2, ":1: fleet has no selector"),
        (EC2 + "names = []\nall = true\n", "is empty"),
        (EC2 + "tags = { n = 1 }\n", "fleet.tags.n = 1 must be text"),
        (EC2.replace("-1", "-1a") + "all = true\n", "is not a region"),
        (EC2 + 'all = true\nclient_secret = "hunter2"\n', "client_secret = *** is not a setting"),
        (FLEET + '[fleet.rules]\necc.of = "move"\n', 'is not a finding code; did you mean "ecc.off"'),
        (FLEET + '[fleet.rules]\n"xid.79" = "ignore"\n', 'is not one of "move"'),
        (FLEET + '[[fleet.check]]\nname = "a"\ncommand = "b"\nevry = "1m"\n', 'did you mean "every"'),
        (FLEET + '[fleet.queue]\ncounts = "failed"\n', "either a url or a command"),
        (FLEET + 'on_evnt = "curl https://example.com/T0/secret"\n', "https://example.com/***"),
        (FLEET + '[[job]]\nname = "j"\nfleet = "rack"\ncommand = "x"\non_done = "down"\n', "cannot stop static hosts"),
        ("", "add a [[fleet]] table"),
    ],
)  # fmt: skip
def test_a_mistake_is_named_with_its_place_and_a_hint(read, text, says):
    with pytest.raises(ConfigError) as raised:
        read(text)
    assert says in str(raised.value)
    assert "f.toml" in str(raised.value)
    assert len(str(raised.value).splitlines()) == 1


def test_all_faults_are_reported_at_once(read):
    with pytest.raises(ConfigError, match=r"(?s):1: interval.*:6: fleet\.mode"):
        read("interval = 5\n" + FLEET + 'mode = "x"\n')


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_saved_on_windows_reads_the_same(read, encoding):
    assert read(FLEET.replace("\n", "\r\n"), encoding) == read(FLEET)


def test_a_fleet_overrides_only_what_it_names(read):
    top = 'interval = "1m"\n[ssh]\nuser = "a"\nport = 2222\n'
    (fleet,) = read(top + FLEET + '[fleet.ssh]\nuser = "b"\n').fleet
    assert (fleet.interval, fleet.ssh.user, fleet.ssh.port) == (60, "b", 2222)


def test_paths_are_relative_to_the_file_and_know_the_home(read, tmp_path):
    config = read('state_dir = "here"\nevent_log = "~/log"\n' + FLEET)
    assert (config.state_dir, config.event_log) == (tmp_path / "here", Path.home() / "log")


def test_the_default_state_depends_on_the_path_alone():
    assert default_state_dir(Path("/etc/fleetwatch/config.toml")) == Path("/var/lib/fleetwatch")
    assert default_state_dir(Path("/srv/a.toml")) == Path("/srv/a.state")


def test_the_order_of_search(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", "xdg")
    for place in (Path("xdg/fleetwatch/config.toml"), Path("fleetwatch.toml")):
        place.parent.mkdir(parents=True, exist_ok=True)
        place.touch()
        assert source.find(None) == place
    monkeypatch.setenv("FLEETWATCH_CONFIG", "named")
    assert (source.find(None), source.find(Path("given"))) == (Path("named"), Path("given"))


def test_static_hosts_take_ranges(read):
    assert read(FLEET.replace("gpu1", "gpu[01-02]")).fleet[0].hosts == ("gpu01", "gpu02")


def test_durations_and_hosts():
    assert [parse_duration(text) for text in ("500ms", "1h30m", "1.5 d")] == [0.5, 5400, 129600]
    assert parse_host("me@[::1]:2222") == Endpoint("::1", 2222, "me")
    assert parse_host("::1") == Endpoint("::1")


@pytest.mark.parametrize(
    "text",
    [
        "[[notify]]\nurl = pbul://HUSH\n",
        'stor = "postgresql://me:a HUSH@db/x"\n',
        "store = postgresql://me:a HUSH@db/x\n",
        'url = "pbul://HUSH"\n',
        'notify = "pbul://HUSH"\n',
        'heartbeat_url = "example.com/HUSH"\n',
    ],
)
def test_a_misplaced_secret_url_is_not_repeated(read, text):
    with pytest.raises(ConfigError) as raised:
        read(text + FLEET)
    assert "HUSH" not in str(raised.value)
