"""Batch's errors, pages and audiences."""

import sys

import pytest

from fleetwatch.clouds.batch.client import batch_audience
from fleetwatch.clouds.batch.fleet import BatchFleet
from fleetwatch.model.cloud_calls import ErrorKind
from tests.clouds.helpers import SECRET, failure_of
from tests.clouds.replay import Reply


@pytest.fixture
def account(replay, watch, monkeypatch):
    """An account on the replay server, with one pool. It signs in at its own `authority`."""
    monkeypatch.setenv("AZURE_TENANT_ID", "tenant")
    monkeypatch.setenv("AZURE_CLIENT_ID", "client")
    monkeypatch.setenv("AZURE_CLIENT_SECRET", SECRET)
    replay.on("pools", {"value": [{"id": "NodeSdkTestPool1"}]})
    where = {"account_url": replay.url, "authority": replay.url, "ca_file": str(replay.ca_file)}
    return watch(BatchFleet(name="f", cloud="azure-batch", all=True, **where))


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ({}, "BadAnswer"),
        ("<html>", "BadAnswer"),
        ({"value": [{"id": "n"}]}, "BadAnswer"),
        ({"value": [], "odata.nextLink": "https://127.0.0.1:1/pools"}, "ForeignLink"),
        (Reply("<html>", 404), "HTTP404"),
        (Reply("", 302, {"Location": "/pools"}), "HTTP302"),
    ],
)
async def test_a_doubtful_answer_is_never_an_empty_pool(account, replay, reply, code):
    replay.on("nodes", reply)
    assert (await account.listing()).code == code


async def test_a_link_with_braces_is_followed(account, replay, recorded):
    replay.on("nodes", {"value": [], "odata.nextLink": replay.url + '/more?after={"id":"a"}'})
    replay.on("more", recorded("azure/batch-node-list.json"))
    assert len(await account.machines()) == 2


def test_each_cloud_has_its_own_audience():
    assert batch_audience("https://a.usgovvirginia.batch.usgovcloudapi.net") == (
        "https://batch.core.usgovcloudapi.net//.default",
        "login.microsoftonline.us",
    )
    assert batch_audience("https://a.chinanorth.batch.chinacloudapi.cn") == (
        "https://batch.chinacloudapi.cn//.default",
        "login.chinacloudapi.cn",
    )


async def test_without_the_extra_the_hint_is_named(lab, fleet, monkeypatch):
    lab.batch.add_pool("p")
    monkeypatch.setitem(sys.modules, "azure.batch.aio", None)
    assert "pip install 'fleetwatch[batch]'" in (await fleet().listing()).message


def ids(*pools):
    return {node.id for pool in pools for node in pool.nodes}


async def test_a_dropped_read_is_repeated(lab, fleet):
    pool = lab.batch.add_pool("p", 4)
    lab.page_size = 2
    lab.fail("batch_pools", drop=True)
    assert set(await fleet().machines()) == ids(pool)


async def test_a_denial_names_the_role_and_reads_the_same_each_time(lab, fleet):
    lab.batch.add_pool("open")
    lab.batch.add_pool("closed")
    lab.fail("batch_nodes", status=403, code="PermissionDenied", machine="closed", times=2)
    watched = fleet()
    denied = await watched.listing()
    assert denied.kind is ErrorKind.DENIED
    assert denied.message.endswith("Azure Batch Account Reader on the Batch account")
    assert await watched.listing() == denied


async def test_a_throttle_holds_back_every_read_of_the_account(lab, fleet):
    lab.batch.add_pool("p")
    lab.fail("batch_pools", status=429, code="TooManyRequests", retry_after=60)
    watched = fleet()
    assert (await watched.listing()).retry_after == 60
    asked = len(lab.calls)
    assert (await failure_of(watched.cloud.tasks(watched.fleet, 0))).kind is ErrorKind.THROTTLED
    assert len(lab.calls) == asked
