import pytest


@pytest.mark.parametrize("is_listed", [True, False])
async def test_a_hold_is_shown_and_released_under_the_new_name(lab, fleetwatch, is_listed):
    vm = await lab.add("a")
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    await fleetwatch("hold", "tiles", "--yes", "--reason", "audit")
    lab.break_gpu("a")
    fleetwatch.configure(lab.config(name="new"))
    if is_listed:
        await fleetwatch("sweep")
        assert lab.actions == []

    assert "until released: audit" in (await fleetwatch("status", "new")).out
    assert "Released fleet new" in (await fleetwatch("release", "new", "--yes")).out
    assert (await fleetwatch("sweep")).code == 0
    assert vm.healthy
