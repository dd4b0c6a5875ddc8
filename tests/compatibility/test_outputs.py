"""Each JSON field and metric that a release gave is still given, with its type."""

import pytest

from tests.compatibility import outputs
from tests.compatibility.night import Night, Webhook


async def test_no_field_or_metric_is_lost(release, lab, fleetwatch, postgres_url):
    async with Webhook().served() as webhook:
        night = Night(lab, fleetwatch, webhook)
        await night.play()
        today = await outputs.collect(night, postgres_url)
    broken = outputs.breaks(outputs.loads((release / "outputs.txt").read_text()), today)
    assert not broken, "\n".join([*broken, "Scripts read these. Add fields, and change none."])


@pytest.mark.parametrize(
    ("today", "complaints"),
    [
        ("a: string\nb: number\nc: null", []),
        ("b: null", ["a is gone"]),
        ("a: number\nb: null", ["a was ['null', 'string'] and is now ['number']"]),
        ("a: null\nb: null", ["a was ['null', 'string'] and is now ['null']"]),
    ],
)
def test_what_counts_as_a_break(today, complaints):
    released = outputs.loads("a: null | string\nb: null")
    assert outputs.breaks(released, outputs.loads(today)) == complaints
