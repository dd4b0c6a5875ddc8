"""No secret reaches a Failure, whatever a server quotes back."""

import re
from pathlib import Path

import pytest

from tests.clouds import azure_bodies, ec2_bodies
from tests.clouds.replay import TOKEN, Reply


async def test_azure_quotes_a_request(azure, replay):
    def echo(request):
        return azure_bodies.refusal(400, TOKEN, request.replace("Bearer ", ""))

    replay.on("virtualMachines", echo)
    failure = await azure().listing()
    assert "Authorization" in failure.message
    assert not re.search(rf"{TOKEN}|\?api-version", repr(failure))


async def test_azure_quotes_a_sign_in(azure, replay, monkeypatch):
    def echo(request):
        form = request.rpartition(" ")[2].replace("client_secret", "x")
        return Reply({"error": "invalid_client", "error_description": form}, 401)

    monkeypatch.setenv("AZURE_CLIENT_SECRET", "hidden/+=secret")
    replay.login = Reply(echo)
    failure = await azure().listing()
    assert "client_id" in failure.message
    assert "hidden" not in failure.message


@pytest.mark.parametrize("as_xml", [True, False])
async def test_ec2_quotes_a_request_signed_from_a_profile(ec2, replay, monkeypatch, as_xml):
    def echo(request):
        signed = request[request.index("X-Amz-Security-Token") :].replace("X-Amz-", "")
        signed = signed.replace("&", " ")
        return ec2_bodies.refusal(400, "InvalidParameter", signed) if as_xml else Reply(signed, 400)

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    (folder := Path.home() / ".aws").mkdir()
    (folder / "credentials").write_text(
        "[default]\naws_access_key_id = hidden-id\n"
        "aws_secret_access_key = hidden-key\naws_session_token = hidden-token\n"
    )
    replay.on("DescribeInstances", echo)
    failure = await ec2().listing()
    assert ("Signature=***" if as_xml else "an answer that is not XML") in failure.message
    assert not re.search("hidden|[0-9a-f]{32}", failure.message)
