"""Signing in to Azure, and sending a request."""

import pytest

from fleetwatch.clouds.azure.http import arm_audience
from fleetwatch.model.cloud_calls import ErrorKind
from tests.clouds.azure.bodies import error_reply, page, serve, vm
from tests.clouds.helpers import SECRET
from tests.clouds.replay import TOKEN, Replay, Reply


async def test_a_link_with_braces_is_followed(azure, replay):
    serve(replay, vm())
    replay.on("virtualMachines", page(link=replay.url + '/second?token={"after":"a"}'))
    replay.on("second", page(vm()))
    assert list(await azure().machines()) == ["vm"]
    assert replay.calls("second")[0].parameters == {"token": '{"after":"a"}'}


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
        "virtualMachines", error_reply(401, "Invalid", f"Bad\n\x1b[2J Bearer {TOKEN}"), page(vm())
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
    assert (failure.kind, replay.requests) == (ErrorKind.CREDENTIALS, [])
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
