"""Real servers on loopback, and the real Apprise."""

import asyncio
import json
import sys
import time
from email.utils import formatdate

import pytest
from apprise.plugins import pagerduty, slack

from fleetwatch.clouds import load_config
from fleetwatch.config.notify import NotifySettings
from fleetwatch.config.source import ConfigError
from fleetwatch.model.notifications import Digest, Message
from fleetwatch.notify import channels
from fleetwatch.notify.channels import Channel, send_test, service_of
from fleetwatch.notify.messages import message_text
from tests.notify.endpoints import SECRET, Smtp

FLEET = '[[fleet]]\nname = "rack"\ncloud = "static"\nhosts = ["127.0.0.1"]\n'
GUEST = (
    "<!channel> @here <at>Ann</at> <b>x</b> &lt;@U1&gt; [see](https://example.com) www.example.com"
)
EVENT = {"event": "attention.parked", "ts": "2030-01-02T03:04:05.000Z", "text": GUEST}
MESSAGE = Message("m-1", EVENT["ts"], "rack", Digest({"attention.parked": 500}, (EVENT,) * 50))


@pytest.fixture
def read(tmp_path):
    def read(*tables):
        (tmp_path / "f.toml").write_text("".join(f"[[notify]]\n{t}\n" for t in tables) + FLEET)
        return load_config(tmp_path / "f.toml")

    return read


async def send(url, seconds=60):
    return await Channel("it", NotifySettings(url=url)).send(MESSAGE, seconds)


def is_text(sent):
    marks = ("<", ">", "@", "&lt;", "](", "://", "www.")
    return "channel" in sent and "more: see" in sent and not any(mark in sent for mark in marks)


async def test_a_webhook_gets_the_documented_body(receiver):
    assert await send(receiver.url("hook")) is None
    (body,) = receiver.got("hook")
    assert is_text(body.pop("text"))
    assert body == {
        "id": "m-1",
        "ts": EVENT["ts"],
        "fleet": "rack",
        "needs_attention": True,
        "title": "fleetwatch: fleet rack needs attention",
        "counts": {"attention.parked": 500},
        "events": [EVENT] * 50,
        "omitted": 450,
    }


@pytest.mark.parametrize("scheme", ["http", "json"], ids=["webhook", "apprise"])
async def test_no_redirect_is_followed(receiver, scheme):
    receiver.answers["old"] = (307, {"Location": receiver.url("new")})
    moved = await send(receiver.url("old", scheme) + "?redirect=yes")
    assert "a redirect, which is never followed" in moved.problem
    assert receiver.got("new") == []


@pytest.mark.parametrize("scheme", ["http", "json"], ids=["webhook", "apprise"])
async def test_no_hang_is_waited_out(receiver, scheme):
    receiver.answers["slow"] = "hang"
    assert (await send(receiver.url("slow", scheme), 0.2)).problem == "it did not answer in 0.2 s"


async def test_retry_after_is_read_in_both_forms_and_bounded(receiver):
    date = formatdate(time.time() + 600, usegmt=True)
    for header, seconds in (("120", 120), (date, 600), ("9" * 30, 3600), ("soon", 0), ("-5", 0)):
        receiver.answers["hook"] = (429, {"Retry-After": header})
        assert (await send(receiver.url("hook"))).retry_after == pytest.approx(seconds, rel=0.1)


async def test_a_pasted_slack_url_gets_slacks_body_with_no_mention(receiver, monkeypatch):
    monkeypatch.setattr(slack.NotifySlack, "webhook_url", receiver.url("slack"))
    assert await send("https://hooks.slack.com/services/T0000/B0000/XXXX") is None
    (body,) = receiver.got("slack")
    assert body["mrkdwn"] is False
    assert is_text(body["attachments"][0]["text"])


@pytest.mark.parametrize(
    "place",
    [
        "prod-1.westus.logic.azure.com:443",
        "a.b.environment.api.powerplatform.com:443/powerautomate/automations/direct",
    ],
)
def test_a_pasted_teams_url_is_known_and_its_card_mentions_nobody(place):
    url = f"https://{place}/workflows/abc123/triggers/manual/paths/invoke?api-version=1&sig=abc"
    assert service_of(url) == "teams"
    plugin = channels.apprise_plugin(url)
    card = plugin.gen_payload(message_text(MESSAGE, plugin.body_maxlen))["attachments"][0][
        "content"
    ]
    assert "entities" not in card["msteams"]
    assert is_text(card["body"][-1]["text"])


async def test_a_repeat_to_pagerduty_is_the_same_incident(receiver, monkeypatch):
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", receiver.url("pd"))
    assert await send("pagerduty://key@api") is None
    (body,) = receiver.got("pd")
    assert (body["event_action"], body["dedup_key"]) == ("trigger", "m-1")
    assert is_text(body["payload"]["summary"])
    assert len(body["payload"]["summary"]) <= 1024


async def test_mail_is_plain_text():
    smtp = Smtp()
    async with await asyncio.start_server(smtp.serve, "127.0.0.1") as server:
        port = server.sockets[0].getsockname()[1]
        people = "from=fw@example.com&to=ann@example.com"
        assert await send(f"mailto://127.0.0.1:{port}?smtp=127.0.0.1&{people}") is None
    (mail,) = smtp.mail
    assert mail["Subject"] == "fleetwatch: fleet rack needs attention"
    assert mail.get_content_type() == "text/plain"
    assert is_text(mail.get_content())


async def test_a_test_names_each_channel_and_its_problem(receiver, read, tmp_path, monkeypatch):
    (tmp_path / "saved").write_text(f"{receiver.url('file')}\r\n", "utf-16")
    (tmp_path / "torn").write_text(f"example.com/{SECRET}")
    monkeypatch.setenv("HOOK", receiver.url("env"))
    monkeypatch.setitem(sys.modules, "apprise", None)
    receiver.answers["gone"] = (404, {})
    config = read(
        'url_file = "saved"',
        'url_env = "HOOK"',
        'url_file = "torn"',
        'url_file = "absent"',
        'url_env = "UNSET_HOOK"',
        f'url = "{receiver.url("gone")}"',
        f'url = "{receiver.url("tls", "https")}"',
        f'url = "{receiver.url("json", "json")}"',
    )
    results = dict(await send_test(config))
    assert SECRET not in json.dumps(results) + repr(config.notify)
    assert (results.pop("saved"), results.pop("HOOK")) == (None, None)
    assert len(receiver.got("file")) == len(receiver.got("env")) == 1
    expected = {
        "torn": "is not a URL",
        "absent": "cannot be read",
        "UNSET_HOOK": "holds nothing",
        "webhook at 127.0.0.1": "answered 404",
        "webhook at 127.0.0.1 (2)": "TLS failed",
        "json": "fleetwatch[apprise]",
    }
    assert results.keys() == expected.keys()
    assert {name: said for name, said in results.items() if expected[name] not in said} == {}


@pytest.mark.parametrize(
    ("table", "says"),
    [
        (f'url = "example.com/{SECRET}"', "notify.url is not a URL"),
        (f'url = "https://[{SECRET}/"', "notify.url is not a URL"),
        (f'url = ["pbul://{SECRET}"]', "must be text"),
        (f'uri = "pbul://{SECRET}"', 'did you mean "url"'),
        (f'url_env = "pbul://{SECRET}"', "must name a variable"),
        (f'url_file = "pbul://{SECRET}"', "a URL itself goes in url"),
        (f'url = "pbul://{SECRET}"\nurl_env = "A"', "only one"),
        ('name = "a"', "needs one of url"),
        (f'url = "pbul://{SECRET}"\nper_hour = 0', "per_hour must be"),
        (f'url = "pbul://{SECRET}"\nfleets = ["rak"]', 'did you mean "rack"'),
        (f'url = "pbul://{SECRET}"\nevents = ["job.*", "atention.*"]', 'mean "attention.*"'),
    ],
)
def test_a_complaint_never_repeats_the_url(read, table, says):
    with pytest.raises(ConfigError) as raised:
        read(table)
    assert says in str(raised.value)
    assert SECRET not in str(raised.value)
