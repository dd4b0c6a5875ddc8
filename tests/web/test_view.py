import asyncio
from dataclasses import replace

from fleetwatch.web.view import ViewCache
from tests.support.waiting import until
from tests.web.client import editing


async def test_a_reading_is_shared_and_redoes_only_what_has_changed(morning):
    views = ViewCache(morning)
    first, *others = await asyncio.gather(*(views.view() for _ in range(20)))
    assert all(view is first for view in others)

    async with editing(morning) as edit:
        await edit.save(
            replace(edit.records["a10-01"], findings=None),
            replace(edit.records["a10-02"], departed=True),
        )

    async def next_view():
        return (view := await views.view()) is not first and view

    second = await until(next_view)
    await views.close()
    redone = {key for key, row in first.rows.items() if second.rows.get(key) is not row}
    assert redone == {"id-a10-01", "id-a10-02"}
    assert (len(second.rows), second.rows["id-a10-01"].state) == (42, "unknown")
    assert second.index.document.tag != first.index.document.tag
