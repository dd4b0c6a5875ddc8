import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


class Metadata(BaseHTTPRequestHandler):
    def do_GET(self):
        allowed = self.headers["Metadata"] or self.headers["X-aws-ec2-metadata-token"] == "t0k=="
        body = self.server.pages.get(self.path.partition("?")[0].rpartition("/")[2])
        self.answer(401 if not allowed else 404 if body is None else 200, body or "")

    def do_PUT(self):
        self.answer(200 if self.path == "/latest/api/token" else 405, "t0k==")

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session", params=[tool for tool in ("curl", "wget") if shutil.which(tool)])
def tools(request, tmp_path_factory):
    """A PATH with one of the two."""
    folder = tmp_path_factory.mktemp("tools")
    for name in (request.param, "sh", "setsid", "timeout", "head", "tail", "tr", "sed", "grep"):
        (folder / name).symlink_to(shutil.which(name))
    return str(folder)


@pytest.fixture
def pages(guest):
    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        server.pages, url = {}, f"http://127.0.0.1:{server.server_port}"
        guest.keys = {"metadata_url": url, "kernel_log": False}
        guest.env["http_proxy"] = url  # through which the token's path would be a whole URL
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.pages
        server.shutdown()


def test_azure_events_count_only_for_the_machines_that_they_name(guest, pages, captures):
    guest.keys["notices"] = "azure"
    assert guest.codes() == ["notice.unreadable"]
    files = sorted((captures / "azure").glob("scheduled-events-*.json"))
    events = [event for file in files for event in json.loads(file.read_text())["Events"]]
    pages["scheduledevents"] = json.dumps({"Events": events}, indent=1)
    expected = {"MySpotVM": ["notice.eviction"], "WestNO_1": ["notice.maintenance"], "West": []}
    for pages["name"], found in expected.items():
        assert guest.codes() == found


def test_a_terminate_event_is_called_a_deletion(guest, pages):
    event = {"EventType": "Terminate", "Resources": ["vm"], "NotBefore": "noon"}
    pages.update(name="vm", scheduledevents=json.dumps({"Events": [event]}))
    (symptom,) = guest.probe(notices="azure").symptoms
    assert (symptom.code, symptom.message) == ("notice.eviction", "Azure will delete it at noon")


def test_ec2_notices_are_read_with_a_token(guest, pages, captures):
    guest.keys["notices"] = "ec2"
    assert guest.codes() == []
    pages["rebalance"] = (captures / "ec2/imds_rebalance.json").read_text()
    pages["instance-action"] = (captures / "ec2/imds_instance_action.json").read_text()
    assert guest.codes() == ["notice.eviction", "notice.rebalance"]
    pages["instance-action"] = "<html>"
    assert guest.codes() == ["notice.unreadable"]


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("spot-1", ["Azure has scheduled a Preempt for Mon, 02 Jun 2025 03:15:30 GMT"]),
        ("set_4", ["Azure began a Freeze"]),
        ("spot", []),
    ],
)
def test_a_machine_takes_its_own_azure_event(guest, pages, name, messages):
    when = "Mon, 02 Jun 2025 03:15:30 GMT"
    events = [
        {"EventId": "a", "EventType": "Preempt", "Resources": ["Spot-1"], "NotBefore": when},
        {"EventId": "b", "EventType": "Freeze", "Resources": ["_set_3", "_set_4"], "NotBefore": ""},
    ]
    document = {"DocumentIncarnation": 2, "Events": events}
    pages.update(name=name, scheduledevents=json.dumps(document, indent=1))
    assert [symptom.message for symptom in guest.probe(notices="azure").symptoms] == messages


@pytest.mark.parametrize(
    ("page", "body", "codes"),
    [
        ("instance-action", '{"action": "stop", "time": "2025-06-02T03:17:00Z"}', ["eviction"]),
        ("rebalance", '{"noticeTime": "2025-06-02T03:05:00Z"}', ["rebalance"]),
        ("instance-action", "<html>", ["unreadable"]),
        ("rebalance", "{}", ["unreadable"]),
        ("rebalance", None, []),
    ],
)
def test_what_an_ec2_notice_means(guest, pages, page, body, codes):
    guest.keys["notices"] = "ec2"
    pages[page] = body
    assert guest.codes() == [f"notice.{code}" for code in codes]


def test_an_azure_answer_with_no_list_of_events_is_unreadable(guest, pages):
    guest.keys["notices"] = "azure"
    pages.update(name="vm", scheduledevents='{"DocumentIncarnation": 2}')
    assert guest.codes() == ["notice.unreadable"]
