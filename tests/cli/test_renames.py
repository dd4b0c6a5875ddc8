import pytest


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
