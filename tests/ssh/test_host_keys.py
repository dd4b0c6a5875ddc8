"""Which host keys are accepted and pinned."""

import pytest

from fleetwatch.ssh.host_keys import is_host_key_accepted
from tests.ssh.reports import codes, public, worked
from tests.support.sshd import make_key


async def test_a_host_key_is_pinned_to_the_machine_and_not_its_address(probe, sshd, store):
    assert worked(await probe())
    first = public(sshd.host_keys[0])
    assert await store.host_key("m1") == first
    assert worked(await probe(sshd.addresses[1]))

    make_key(sshd.host_keys[0])
    sshd.restart()
    report = await probe(sshd.addresses[2])
    assert report.answered
    assert codes(report) == ["ssh.host_key_changed"]
    assert "Accepted" not in sshd.log
    assert await store.host_key("m1") == first
    assert worked(await probe(machine_id="next at the address"))


@pytest.mark.parametrize("kind", ["rsa", "ecdsa"])
async def test_a_server_may_gain_a_kind_of_key_but_not_lose_the_pinned_one(probe, sshd, kind):
    old, new = make_key(sshd.folder / kind, kind), sshd.host_keys[0]
    for keys, expected in ([old], []), ([new, old], []), ([new], ["ssh.host_key_changed"]):
        sshd.host_keys = keys
        sshd.restart()
        assert codes(await probe()) == expected


async def test_a_refused_login_is_an_answer_and_pins_nothing(probe, store, tmp_path):
    report = await probe(key=make_key(tmp_path / "stranger"))
    assert report.answered
    assert codes(report) == ["ssh.login_refused"]
    assert await store.host_key("m1") is None


@pytest.mark.parametrize(
    ("known", "is_accepted"),
    [
        pytest.param([], True, id="the first key that is offered"),
        pytest.param(["other", "key"], True, id="one of those that are pinned"),
        pytest.param(["other"], False, id="not another than the pinned one"),
        pytest.param(["@revoked key"], False, id="not a revoked one, even at first use"),
        pytest.param(["key", "@revoked key"], False, id="not a revoked one, even if pinned"),
        pytest.param(["@revoked other"], True, id="the first, if only others are revoked"),
    ],
)
def test_which_key_is_accepted(known, is_accepted):
    assert is_host_key_accepted("key", known) is is_accepted
