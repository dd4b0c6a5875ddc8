"""Resource Manager's errors, pages and throttles."""

import pytest

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.machine import Action
from tests.clouds.azure.bodies import error_reply, page, serve, vm
from tests.clouds.helpers import failure_of
from tests.clouds.replay import DROP, Replay, Reply


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (error_reply(409, "SkuNotAvailable"), ErrorKind.CAPACITY),
        (error_reply(409, "SpotPriceGreaterThanProvidedMaxPrice"), ErrorKind.CAPACITY),
        (
            error_reply(409, "OperationNotAllowed", "Exceeds the approved Cores quota"),
            ErrorKind.QUOTA,
        ),
        (error_reply(429, "OperationNotAllowed", "quota", retry_after="1"), ErrorKind.THROTTLED),
        (error_reply(401, "ExpiredAuthenticationToken"), ErrorKind.CREDENTIALS),
        (error_reply(403, "AuthorizationFailed"), ErrorKind.DENIED),
        (error_reply(409, "ScopeLocked"), ErrorKind.PROTECTED),
        (error_reply(400, "BadRequest"), ErrorKind.UNSUPPORTED),
        (error_reply(409, "OperationNotAllowed", retry_after="1"), ErrorKind.WRONG_STATE),
        (error_reply(404, "NotFound"), ErrorKind.NOT_FOUND),
        (error_reply(409, "MissingSubscriptionRegistration"), ErrorKind.UNCERTAIN),
        (error_reply(500, "OperationNotAllowed"), ErrorKind.UNCERTAIN),
        (Reply("<html>", 503), ErrorKind.UNCERTAIN),
        (DROP, ErrorKind.UNCERTAIN),
    ],
)
async def test_a_failed_action_is_classified_and_sent_once(azure, replay, reply, kind):
    serve(replay, vm())
    replay.on("deallocate", reply)
    watched = azure()
    failure = await failure_of(watched.cloud.begin(Action.STOP, await watched.only()))
    assert failure.kind is kind
    assert [call.name for call in replay.requests if call.method == "POST"] == ["deallocate"]


@pytest.mark.parametrize(
    ("reply", "hint"),
    [
        (error_reply(403, "AuthorizationFailed"), "assign the role"),
        (
            error_reply(403, "DenyAssignmentAuthorizationFailed"),
            "no role overrules a deny assignment",
        ),
        (error_reply(403, "AuthorizationFailed", "because of the deny assignment"), "no role"),
        (error_reply(403, "RequestDisallowedByPolicy"), "have the policy's owner"),
        (Reply("<html>", 403), "check for a proxy"),
    ],
)
async def test_each_kind_of_denial_has_its_own_hint(azure, replay, reply, hint):
    serve(replay, vm())
    replay.on("start", reply)
    watched = azure()
    failure = await failure_of(watched.cloud.begin(Action.START, await watched.only()))
    assert failure.kind is ErrorKind.DENIED
    assert failure.message.partition("; ")[2].startswith(hint)


@pytest.mark.parametrize(
    "second",
    [{}, {"value": None}, "<html>", {"value": [7]}, error_reply(500, "Oops"), DROP],
    ids=str,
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
    assert "loop" in (await azure().listing()).message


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


@pytest.mark.parametrize(
    "hiccup", [error_reply(503, "Busy"), error_reply(429, "Slow", retry_after="0.1")]
)
async def test_a_read_is_repeated_after_a_hiccup(azure, replay, hiccup):
    serve(replay, vm())
    replay.on("virtualMachines", hiccup, hiccup, page(vm()))
    assert list(await azure().machines()) == ["vm"]


async def test_a_throttled_api_is_left_alone_and_the_others_are_not(azure, replay):
    serve(replay, vm())
    watched = azure()
    machine = await watched.only()
    replay.requests.clear()
    replay.on("virtualMachines", error_reply(429, "OperationNotAllowed", retry_after="1200"))
    for _ in range(3):
        failure = await watched.listing()
        assert (failure.kind, round(failure.retry_after, -2)) == (ErrorKind.THROTTLED, 1200)
    assert len(replay.requests) == 1
    assert await watched.cloud.get(machine) == machine
