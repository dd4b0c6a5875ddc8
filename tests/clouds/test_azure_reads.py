"""Listing and reading Azure VMs, when the answers are odd or wrong."""

import asyncio

import pytest

from fleetwatch.clouds.azure.http import arm_audience
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.machine import Action, Power, StopCause
from tests.clouds.azure_bodies import page, ref, refusal, serve, view, vm
from tests.clouds.helpers import SECRET, failure_of
from tests.clouds.replay import DROP, HANG, TOKEN, Replay, Reply
from tests.support.waiting import until

NICS = "Network/networkInterfaces"


@pytest.mark.parametrize(
    ("status", "power", "cause"),
    [
        (view("starting"), Power.STARTING, None),
        (view("deallocating"), Power.STOPPING, None),
        (view("stopped"), Power.HALTED, StopCause.REQUESTED),
        (view("stopped", "updating"), Power.UNKNOWN, None),
        (view("deallocated", "failed/AllocationFailed"), Power.STOPPED, None),
        (view("hibernating"), Power.UNKNOWN, None),
        ({"statuses": []}, Power.UNKNOWN, None),
    ],
)
async def test_power_states(azure, replay, status, power, cause):
    serve(replay, vm(instanceView=status))
    replay.on("instanceView", status)
    machine = await azure().only()
    assert (machine.power, machine.stop and machine.stop.cause) == (power, cause)


async def test_only_nvidia_sizes_have_a_gpu(azure, replay):
    nvidia = (
        "NV36ads_A10_v5 NC4as_T4_v3 ND96asr_v4 ND96amsr_A100_v4 NC6s_v3 NV12s_v3 NCC40ads_H100_v5"
    )
    others = "NV8as_v4 NV4ads_V710_v5 ND96isr_MI300X_v5 NG8ads_V620_v1 NP10s NM16ads_MA35D D2s_v3"
    sizes = f"{nvidia} {others}".split()
    serve(replay, *(vm(size, hardwareProfile={"vmSize": f"Standard_{size}"}) for size in sizes))
    assert [name for name, m in (await azure().machines()).items() if m.has_gpu] == nvidia.split()


async def test_a_spot_vm_that_eviction_deletes_keeps_its_host(azure, replay):
    serve(replay, vm(priority="SpotPlus", evictionPolicy="Delete"))
    machine = await azure().only()
    assert (machine.spot, machine.can) == (True, {Action.START, Action.REBOOT})
    assert machine.can_at_a_loss == {Action.STOP, Action.REDEPLOY}
    assert "Delete" in machine.why_not


@pytest.mark.parametrize(
    "second", [{}, {"value": None}, "<html>", {"value": [7]}, refusal(500, "Oops"), DROP], ids=str
)
async def test_a_bad_later_page_fails_the_listing(azure, replay, second):
    serve(replay, vm())
    replay.on("virtualMachines", page(vm(), link=f"{replay.url}/second"))
    replay.on("second", second)
    assert (await azure().listing()).kind is ErrorKind.UNCERTAIN


async def test_an_empty_page_is_not_the_last_and_a_repeated_one_is_an_error(azure, replay):
    serve(replay, vm())
    link = f"{replay.url}/second"
    replay.on("virtualMachines", page(link=link))
    replay.on("second", page(vm()), page(vm(), link=link))
    assert list(await azure().machines()) == ["vm"]
    assert "circle" in (await azure().listing()).message


async def test_the_token_goes_to_no_other_origin(azure, replay, tmp_path_factory):
    async with Replay(tmp_path_factory.mktemp("other")) as other:
        serve(replay, vm())
        watched = azure()
        replay.on("start", Reply("", 202, {"Azure-AsyncOperation": f"{other.url}/operation"}))
        assert await watched.cloud.begin(Action.START, await watched.only()) is None
        assert (await watched.cloud.poll(f"{other.url}/operation")).progress == "forgotten"
        replay.on("virtualMachines", page(link=f"{other.url}/second"))
        assert (await watched.listing()).code == "ForeignLink"
        replay.on("virtualMachines", Reply("", 307, {"Location": other.url}))
        assert (await watched.listing()).code == "HTTP307"
        assert (
            await azure(endpoint_url=other.url.replace("https", "http")).listing()
        ).code == "PlainHttp"


@pytest.mark.parametrize("hiccup", [refusal(503, "Busy"), refusal(429, "Slow", retry_after="0.1")])
async def test_a_read_is_repeated_after_a_hiccup(azure, replay, hiccup):
    serve(replay, vm())
    replay.on("virtualMachines", hiccup, hiccup, page(vm()))
    assert list(await azure().machines()) == ["vm"]


async def test_a_throttled_api_is_left_alone_and_the_others_are_not(azure, replay):
    serve(replay, vm())
    watched = azure()
    machine = await watched.only()
    replay.seen.clear()
    replay.on("virtualMachines", refusal(429, "OperationNotAllowed", retry_after="1200"))
    for _ in range(3):
        failure = await watched.listing()
        assert (failure.kind, round(failure.retry_after, -2)) == (ErrorKind.THROTTLED, 1200)
    assert len(replay.seen) == 1
    assert await watched.cloud.get(machine) == machine


async def test_a_vm_that_is_listed_after_its_deletion_is_left_out(azure, replay):
    serve(replay, vm())
    replay.on("statusOnly", page())
    replay.on("instanceView", refusal(404, "ResourceNotFound"))
    assert await azure().machines() == {}


async def test_a_name_with_a_new_id_is_another_machine(azure, replay):
    serve(replay, vm())
    replay.on("vm", vm(vmId="new"))
    watched = azure()
    assert await watched.cloud.get(await watched.only()) is None


@pytest.mark.parametrize(
    "reply",
    [
        refusal(404, "SubscriptionNotFound"),
        refusal(403, "AuthorizationFailed"),
        Reply("<html>", 404),
        {},
    ],
)
async def test_a_vm_that_cannot_be_read_is_not_gone(azure, replay, reply):
    serve(replay, vm())
    replay.on("vm", reply)
    watched = azure()
    await failure_of(watched.cloud.get(await watched.only()))


async def test_the_primary_address_is_found_in_another_group(azure, replay, caplog):
    nics = [
        {"id": ref("spare", NICS)},
        {"id": ref("main", NICS, "network"), "properties": {"primary": True}},
    ]
    settings = [
        {"privateIPAddress": "127.0.0.2"},
        {"privateIPAddress": "127.0.0.3", "primary": True},
    ]
    serve(replay, vm(networkProfile={"networkInterfaces": nics}))
    replay.on("networkInterfaces", page())
    nic = {"properties": {"ipConfigurations": [{"properties": setting} for setting in settings]}}
    replay.on("main", nic, refusal(403, "AuthorizationFailed"))
    watched = azure(resource_group="rg")

    assert (await watched.only()).private_address == "127.0.0.3"
    assert (await watched.only()).private_address is None
    assert "azure-role.json" in caplog.text


async def test_missing_credentials_are_named_and_mended_ones_picked_up(
    azure, replay, monkeypatch, caplog
):
    serve(replay, vm())
    watched = azure()
    monkeypatch.delenv("AZURE_CLIENT_SECRET")
    failure = await watched.listing()
    assert failure.kind is ErrorKind.CREDENTIALS
    assert "az login" in failure.message
    monkeypatch.setenv("AZURE_CLIENT_SECRET", SECRET)
    assert await watched.machines()
    assert [record.name for record in caplog.records if record.name == "fleetwatch"] == []


async def test_a_refused_token_is_replaced(azure, replay):
    serve(replay, vm())
    replay.on(
        "virtualMachines", refusal(401, "Invalid", f"Bad\n\x1b[2J Bearer {TOKEN}"), page(vm())
    )
    watched = azure()
    failure = await watched.listing()
    assert failure.kind is ErrorKind.CREDENTIALS
    assert failure.message.isprintable()
    assert TOKEN not in failure.message
    assert await watched.machines()
    assert [login["scope"] for login in replay.logins] == [
        "https://management.azure.com/.default"
    ] * 2


async def test_a_refused_login_gives_the_reason_and_not_the_secret(azure, replay):
    reason = f"AADSTS7000215: Invalid client secret {SECRET}"
    replay.login = Reply({"error": "invalid_client", "error_description": reason}, 401)
    failure = await azure().listing()
    assert (failure.kind, replay.seen) == (ErrorKind.CREDENTIALS, [])
    assert "AADSTS7000215" in failure.message
    assert SECRET not in failure.message


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
async def test_a_certificate_is_trusted_only_when_named(azure, replay, monkeypatch, variable):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)
    serve(replay, vm())
    assert "certificate" in (await azure(ca_file=None).listing()).message
    monkeypatch.setenv(variable, str(replay.ca_file))
    assert await azure(ca_file=None).machines()


@pytest.mark.parametrize(
    ("host", "authority"),
    [
        ("management.usgovcloudapi.net", "login.microsoftonline.us"),
        ("management.chinacloudapi.cn", "login.chinacloudapi.cn"),
        ("management.azure.com", None),
    ],
)
def test_a_sovereign_cloud_is_its_own_audience_and_authority(host, authority):
    endpoint = f"https://{host}"
    assert arm_audience(endpoint) == (f"{endpoint}/.default", authority)


async def test_a_fleets_authority_wins_over_the_variable(azure, replay, tmp_path_factory):
    serve(replay, vm())
    async with Replay(tmp_path_factory.mktemp("other")) as other:
        both = other.ca_file.with_name("both.pem")
        both.write_text(other.ca_file.read_text() + replay.ca_file.read_text())
        await azure(authority=other.url, ca_file=str(both)).listing()
        assert (len(other.logins), len(replay.logins)) == (1, 0)


async def test_a_hung_listing_is_cancelled_at_once(azure, replay):
    replay.on("virtualMachines", HANG)
    listing = asyncio.create_task(azure().listing())
    await until(lambda: replay.seen)
    listing.cancel()
    await asyncio.wait([listing], timeout=2)
    assert listing.cancelled()
