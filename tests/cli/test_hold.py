"""`hold`, `release` and `repin`, as a person types them."""

import pytest

from tests.support.sshd import make_key


async def test_a_hold_outranks_faults_and_orders_until_released(lab, fleetwatch):
    vm = await lab.add("a")
    fleetwatch.configure(lab.config())
    await fleetwatch.daemon()
    held = await fleetwatch("hold", "a", "--reason", "debugging")
    assert held.code == 0, held.out + held.err
    assert held.out == "Holding a until released.\n"

    refused = await fleetwatch("down", "a")
    assert refused.code == 1
    assert "could not carry out its order" in refused.out
    assert "holds it (debugging)" in refused.out
    lab.break_gpu("a")
    await fleetwatch.logs("action.blocked", code="hold")
    assert "a still has a hold of its own" in (await fleetwatch("release", "tiles", "-y")).out
    assert lab.actions == []

    assert (await fleetwatch("release", "a")).out == "Released a.\n"
    await fleetwatch.logs("repair.succeeded")
    assert vm.healthy  # the refused order was not kept


async def test_a_hold_for_a_time_ends_by_itself(lab, fleetwatch):
    await lab.add("a")
    fleetwatch.configure(lab.config())
    await fleetwatch.daemon()
    assert (
        "fleet tiles (1 machine) for 4 s"
        in (await fleetwatch("hold", "tiles", "--for", "4s", "--yes")).out
    )
    lab.break_gpu("a")
    (placed,) = await fleetwatch.logs("hold.placed")
    started, *_ = await fleetwatch.logs("action.started")
    assert started["ts"] >= placed["evidence"]["until"]


async def test_a_hold_for_ages_is_bad_usage(fleetwatch):
    result = await fleetwatch("hold", "a", "--for", "9999999d")
    assert result.code == 2, result.out + result.err
    assert "until released" in result.err


@pytest.mark.parametrize(
    ("is_listed", "is_empty", "is_shared"),
    [(True, False, False), (False, False, False), (False, True, False), (True, True, True)],
)
async def test_a_hold_is_shown_and_released_under_the_new_name(
    lab, fleetwatch, request, is_listed, is_empty, is_shared
):
    top = f'store = "{request.getfixturevalue("postgres_url")}"\n' if is_shared else ""
    vm = await lab.add("a")
    fleetwatch.configure(top + lab.config(**{"tags": {"no": "such"}} if is_empty else {}))
    await fleetwatch("sweep")
    await fleetwatch("hold", "tiles", "--yes", "--reason", "audit")
    lab.break_gpu("a")
    fleetwatch.configure(top + lab.config(name="new"))
    if is_listed:
        await fleetwatch("sweep")
        assert lab.actions == []

    assert "until released: audit" in (await fleetwatch("status", "new")).out
    assert "Released fleet new" in (await fleetwatch("release", "new", "--yes")).out
    assert (await fleetwatch("sweep")).code == 0
    assert vm.healthy


async def test_repin_accepts_a_changed_host_key(fleetwatch, sshd):
    fleetwatch.configure(
        f'[ssh]\nuser = "{sshd.user}"\nkey = "{sshd.key}"\nport = {sshd.port}\n'
        f'[[fleet]]\nname = "rack"\ncloud = "static"\nhosts = ["{sshd.host}"]\ngpus = 0\n'
    )
    await fleetwatch("sweep")
    make_key(sshd.host_keys[0])
    sshd.restart()
    assert "repin" in (await fleetwatch("sweep")).out
    assert (await fleetwatch("repin", sshd.host)).code == 0
    assert (await fleetwatch("sweep")).code == 0
