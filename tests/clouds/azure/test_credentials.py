"""Which credentials sign in, to which tenant, and what is said when none does."""

import json
import os

import pytest

from fleetwatch import clouds
from fleetwatch.lab.azure.identity import TENANT
from fleetwatch.model.cloud_calls import ErrorKind
from tests.clouds.azure.bodies import error_reply, serve, vm
from tests.clouds.replay import TOKEN

ANSWER = json.dumps({"accessToken": TOKEN, "expires_on": 2**32})


@pytest.fixture
def az(tmp_path, monkeypatch):
    """Installs a stand-in for `az`, alone on the PATH. The chain leaves out managed identities."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "dev")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(folder))

    def install(script):
        (folder / "az").write_text(f"#!/bin/sh\nPATH={os.defpath}\n{script}\n")
        (folder / "az").chmod(0o755)

    return install


async def test_each_fleet_asks_az_for_its_own_tenant(azure, replay, az, tmp_path):
    serve(replay, vm())
    az(f"echo \"$*\" >> {tmp_path}/asked; echo '{ANSWER}'")
    first, second = azure(tenant="first.example"), azure(tenant="second.example")
    assert await first.machines() == await second.machines()
    asked = [line.split()[-2:] for line in (tmp_path / "asked").read_text().splitlines()]
    assert asked == [["--tenant", "first.example"], ["--tenant", "second.example"]]
    assert first.fleet.account != second.fleet.account


async def test_a_fleets_tenant_wins_over_the_variable(lab, fleet, monkeypatch):
    await lab.add("vm")
    monkeypatch.setenv("AZURE_TENANT_ID", "another")
    assert "AADSTS90002" in (await fleet().listing()).message
    assert await fleet(tenant=TENANT).machines()


async def test_the_error_of_az_is_passed_on(azure, az):
    az("echo 'ERROR: AADSTS53003: Blocked by Conditional Access. Run az login' >&2; exit 1")
    failure = await azure().listing()
    assert failure.kind is ErrorKind.CREDENTIALS
    assert "AADSTS53003: Blocked by Conditional Access" in failure.message


@pytest.mark.usefixtures("az")
async def test_without_az_no_source_is_blamed(azure):
    assert "no source of credentials is set up" in (await azure().listing()).message


@pytest.mark.slow
async def test_az_may_take_longer_than_the_sdk_allows(azure, az):
    az(f"sleep 10.5; echo '{ANSWER}'")
    fleet = azure().fleet  # the variables are set too, but this chain does not read them
    assert await clouds.provider_of(fleet).credential_used(fleet) == "your `az login`"


@pytest.mark.parametrize(
    ("status", "code", "hint"),
    [
        (401, "InvalidAuthenticationTokenTenant", "set the fleet's tenant"),
        (401, "RequestDisallowedByAzure", "multi-factor"),
        (403, "AuthorizationFailed", "assign the role"),
    ],
)
async def test_a_refusal_names_the_credentials_that_were_used(azure, replay, status, code, hint):
    replay.on("virtualMachines", error_reply(status, code, "No."))
    failure = await azure().listing()
    assert "signed in with the AZURE_* variables" in failure.message
    assert hint in failure.hint


async def test_a_managed_identity_that_wins_over_az_is_named(azure, replay, az, monkeypatch):
    az(f"echo '{ANSWER}'")
    monkeypatch.setenv("AZURE_POD_IDENTITY_AUTHORITY_HOST", replay.url)  # not the metadata address
    monkeypatch.delenv("AZURE_TOKEN_CREDENTIALS")
    monkeypatch.delenv("AZURE_CLIENT_SECRET")
    replay.login.body["resource"] = "https://management.azure.com"
    fleet = azure(tenant="first.example").fleet
    used = await clouds.provider_of(fleet).credential_used(fleet)
    assert (used, len(replay.logins)) == ("this machine's managed identity", 1)
