"""Checking the rights of a Batch fleet."""

from tests.clouds.helpers import granted_rights

RIGHT = "reading jobs and their tasks"


async def test_the_right_to_read_jobs_is_checked_by_reading(lab, fleet):
    lab.batch.add_pool("p")
    assert await granted_rights(fleet()) == {RIGHT: True}


async def test_a_denied_read_of_jobs_is_a_missing_right(lab, fleet):
    lab.batch.add_pool("p")
    lab.fail("batch_jobs", status=403, code="PermissionDenied")
    assert await granted_rights(fleet()) == {RIGHT: False}
