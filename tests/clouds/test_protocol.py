"""A cloud error keeps its hint apart from its cause, and holds no secret."""

import re
from pathlib import Path

import pytest

from fleetwatch.clouds.protocol import cloud_error
from fleetwatch.model.cloud_calls import ErrorKind
from tests.clouds.azure import bodies as azure_bodies
from tests.clouds.ec2 import bodies as ec2_bodies
from tests.clouds.replay import TOKEN, Reply


async def test_azure_quotes_a_request(azure, replay):
    def echo(request):
        return azure_bodies.error_reply(400, TOKEN, request.replace("Bearer ", ""))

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
        return (
            ec2_bodies.error_reply(400, "InvalidParameter", signed)
            if as_xml
            else Reply(signed, 400)
        )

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


@pytest.mark.parametrize(
    ("cause", "hint", "message"),
    [
        ("it is locked", "remove the lock", "it is locked; remove the lock"),
        ("one thing; another", "", "one thing; another"),
        ("it is denied", "check this; then that", "it is denied; check this; then that"),
    ],
)
def test_the_message_is_the_cause_and_then_the_hint(cause, hint, message):
    failure = cloud_error(ErrorKind.DENIED, "Code", cause, hint).failure

    assert failure.message == message
    assert failure.cause == cause
    assert failure.hint == hint
