"""The report's figures, against nights whose true values are known."""

import csv
import io
from asyncio import sleep
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from fleetwatch.model.event import Event
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.trace import Actor, Happening
from fleetwatch.reports.timeline import Kind
from fleetwatch.reports.usage import export, words
from fleetwatch.reports.usage.figures import gather
from fleetwatch.reports.usage.page import page
from tests.support.virtual import BAD, BROKEN, EPOCH, HOUR, MINUTE, fleet, now, virtual

A_LOOK = 32 / HOUR


async def gathered(sky, since=EPOCH, until=None, **keys):
    return await gather([fleet(**keys)], sky.store, sky.clock(), since, until or now(), "EUR")


async def reported(sky, *range_, **keys):
    document = export.document(await gathered(sky, *range_, **keys))
    return document | {each["name"]: each for each in document["machines"] + document["fleets"]}


def failures(number):
    return Symptom("job.out_of_memory", "a job ran out of memory", {"count": number})


@pytest.mark.slow
@virtual
async def test_a_night_in_observe_mode_costs_what_it_should(sky):
    sky.add(10)
    async with sky.watched(mode="observe"):
        await sleep(2 * HOUR)
        sky.vms["vm0"].gpu = BAD
        sky.evict("vm1")
        await sleep(HOUR)
        sky.switch_off("vm2")
        sky.vms["vm3"].set(power=Power.HALTED)
        await sleep(HOUR)
        sky.switch_on("vm1")
        await sleep(HOUR)
        report = await reported(sky, hourly_price=2.0)
        unpriced = await reported(sky)
    tiles = report["tiles"]
    hours = {"faulty": 3, "evicted": 2, "off": 2, "down": 2, "broken": 5, "unwatched": 0}
    assert {each: tiles[f"{each}_hours"] for each in hours} == pytest.approx(hours, abs=2 * A_LOOK)
    assert tiles["availability"] == pytest.approx(41 / 48, abs=0.001)
    assert tiles["broken_cost_estimate"] == pytest.approx(10, abs=0.05)
    assert unpriced["total"]["broken_cost_estimate"] is None
    assert [tiles[each] for each in ("evictions", "faults", "stops", "repairs")] == [1, 1, 1, 0]
    assert (tiles["evictions_unconfirmed"], tiles["hours_are_estimates"]) == (0, False)
    assert report["vm2"]["availability"] == 1
    assert tiles["eviction_recover_median_s"] == pytest.approx(2 * HOUR, abs=MINUTE)
    assert [(each["machine"], each["card"]) for each in report["bad_cards"]] == [
        ("vm0", "GPU-vm0-1")
    ]


@virtual
async def test_delays_and_repairs(sky):
    sky.add(10)
    sky.vms["vm0"].next_gpus = [BAD]
    async with sky.watched():
        await sleep(HOUR + 7)
        broke, sky.vms["vm0"].gpu = now(), BAD
        sky.evict("vm1")
        await sleep(HOUR)
        usage = await gathered(sky)
    tiles = export.document(usage)["fleets"][0]
    fault, eviction = (usage.figures.of(kind)[0] for kind in (Kind.FAULT, Kind.EVICTION))
    assert fault.noticed - broke <= tiles["fault_detect_worst_s"] <= MINUTE
    assert tiles["eviction_detect_worst_s"] == pytest.approx(eviction.noticed - broke, abs=0.1)
    assert [tiles[f"{each}_detect_is_upper_bound"] for each in ("fault", "eviction")] == [1, 0]
    assert [tiles[each] for each in ("faults", "repairs_failed", "repairs_succeeded")] == [1, 1, 1]
    assert tiles["bad_cards"] == 2
    a_move = sky.stop_takes + sky.start_takes + sky.boot_takes
    assert 2 * a_move <= tiles["fault_recover_median_s"] <= 2 * a_move + 45
    assert 0 < tiles["broken_hours"] < tiles["repairing_hours"]  # it was off for some of that


@virtual
async def test_each_eviction_counts_once_however_it_shows(sky):
    sky.add(20)
    sky.vms["vm1"].set(can=frozenset())  # an eviction deletes only what cannot be stopped
    async with sky.watched():
        await sleep(HOUR + 7)
        sky.evict("vm0")
        sky.delete("vm1", Happening.EVICTED, Actor.PLATFORM)
        sky.trace(sky.vms["vm2"], Happening.EVICTED, Actor.PLATFORM)
        sky.reboot("vm2", new_host=True)
        sky.reboot("vm3")
        sky.delete("vm4")
        await sleep(MINUTE)
        early = await reported(sky)
        await sleep(HOUR)
        late = await reported(sky)
    assert (early["total"]["evictions"], early["total"]["evictions_unconfirmed"]) == (1, 1)
    assert [late[f"vm{n}"]["evictions"] for n in range(5)] == [1, 1, 1, 0, 0]
    assert [late["total"][each] for each in ("evictions_unconfirmed", "reboots", "stops")] == [
        0,
        1,
        0,
    ]


@virtual
async def test_a_refused_repair_leaves_the_machine_faulty(sky):
    sky.add(gpu=BROKEN)
    sky.troubles["stop"] = [Failure(Trouble.DENIED, "Denied", "no")] * 99
    async with sky.watched():
        await sleep(HOUR)
        total = (await reported(sky))["total"]
    assert total["faulty_hours"] == pytest.approx(1, abs=A_LOOK)
    assert (total["repairs"], total["repairs_refused"]) == (1, 1)
    assert total["fault_detect_median_s"] is None  # it was never seen well
    assert total["availability"] == 0


@virtual
async def test_failed_jobs_keep_counting_and_the_log_stays_quiet(sky):
    vm = sky.add(2)
    for _ in range(2):  # the count outlives a process
        async with sky.watched():
            for _ in range(100):
                vm.log.append(failures(3))
                await sleep(MINUTE)
    assert len(sky.events) == 1
    whole, part = await reported(sky), await reported(sky, EPOCH + 30 * MINUTE, EPOCH + 80 * MINUTE)
    assert [whole[name]["failed_jobs_estimate"] for name in ("vm0", "vm1")] == [0, 600]
    assert part["total"]["failed_jobs_estimate"] == pytest.approx(150, abs=4)


@virtual
async def test_sweeps_give_estimates_and_an_absence_gives_nothing(sky):
    sky.add(gpu=BROKEN)
    sky.add(3)
    for hour in range(4):
        await sleep(EPOCH + hour * HOUR - now())
        await sky.sweep(mode="observe")
        sky.switch_off("vm1", StopCause.EVICTED) if hour == 0 else None
    await sleep(EPOCH + 12 * HOUR - now())
    usage = await gathered(sky)
    total = export.document(usage)["total"]
    assert total["hours_are_estimates"]
    assert [total["broken_hours"], total["unwatched_hours"]] == pytest.approx([3, 36], abs=0.01)
    assert total["evicted_hours"] == pytest.approx(3, abs=0.01)
    assert "~3.0 h spent on broken machines. 75% of the time was not watched" in words.headline(
        usage
    )


@virtual
async def test_generations_are_counted_by_cause(sky):
    lease = await sky.store.acquire("tiles", "me")
    causes = ("lost", "lost", "failed", "done")
    events = [Event("job.ended", "tiles", job="llm", code=each) for each in causes]
    await sky.store.commit(lease, sky.clock(), events=[*events, Event("task.failed", "tiles")])
    await sleep(1)
    tiles = (await reported(sky))["tiles"]
    counted = ("generations_lost", "generations_failed", "failed_tasks", "availability")
    assert [tiles[each] for each in counted] == [2, 1, 1, None]


class Markup(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, text):
        self.text += text


@virtual
async def test_hostile_text_stays_text(sky):
    name = '=1"><img src=x onerror=y>'
    vm = sky.add(gpu=replace(BAD, uuid="</td><script>z</script>"))
    vm.set(name=name)
    vm.log.append(Symptom("xid.79", "</title></svg><iframe>"))
    sky.vms = {name: vm}
    async with sky.watched(mode="observe"):
        await sleep(HOUR)
        usage = await gathered(sky, hourly_price=1.0)
    markup = Markup(page(replace(usage, currency="<b>")))
    assert not markup.names & {"img", "src", "href", "onerror", "script", "iframe", "b"}
    assert name in markup.text
    whole, machine = csv.DictReader(io.StringIO(export.spreadsheet(usage)))
    assert (whole["row"], machine["name"]) == ("fleet", f"'{name}")
    assert float(machine["broken_cost_estimate"]) == pytest.approx(1, abs=0.01)


@virtual
async def test_what_was_off_before_it_was_watched_is_no_downtime(sky):
    sky.add(power=Power.HALTED)
    sky.add()
    sky.evict("vm1")
    await sleep(9 * HOUR)
    async with sky.watched(mode="observe"):
        await sleep(HOUR)
        total = (await reported(sky, hourly_price=3.0))["total"]
    assert [total[each] for each in ("evictions", "stops", "broken_hours")] == [0, 0, 0]
    billed = [total[each] for each in ("evicted_hours", "halted_hours", "halted_cost_estimate")]
    assert billed == pytest.approx([1, 1, 3], abs=0.01)


@virtual
async def test_a_young_watch_and_a_deleted_machine_are_owned_up_to(sky):
    sky.add(3, can=frozenset())
    async with sky.watched(mode="observe"):
        await sleep(20)
        sky.vms["vm0"].gpu = BAD
        await sleep(HOUR)
        sky.delete("vm1", Happening.EVICTED, Actor.PLATFORM)
        await sleep(HOUR)
        usage = await gathered(sky, EPOCH - 24 * HOUR)
        worn = (await reported(sky))["vm0"]
    assert worn["starting_hours"] == 0  # it had been found well, though only just adopted
    assert f"No machine is on record before {words.when(EPOCH)}." in words.headline(usage)
    assert dict(words.facts(usage.fleets[0], "EUR"))["Evictions"].endswith("1 ended in deletion")
    assert "empty place is not counted as downtime" in " ".join(words.notes(usage))


@virtual
async def test_nothing_is_claimed_of_a_stopped_daemon_or_of_logs_that_are_not_read(sky):
    sky.add()
    await sky.sweep()
    await sleep(2 * MINUTE)
    async with sky.watched():
        await sleep(10 * MINUTE)
    await sleep(12 * MINUTE)
    assert (await reported(sky))["vm0"]["unwatched_hours"] == pytest.approx(0.2, abs=A_LOOK)
    for logs in ([], ["/var/log/job.log"]):
        said = page(await gathered(sky, **{"logs": logs} if logs else {}))
        assert ("counted from logs" in said, "No failed jobs are counted" in said) == (
            bool(logs),
            not logs,
        )
