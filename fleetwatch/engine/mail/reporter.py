"""Fill a fleet's mailboxes: with its events, and with the matters that have lasted."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from fleetwatch.engine.arbiter import Arbiter
from fleetwatch.engine.world import World
from fleetwatch.jobs import ledger
from fleetwatch.model.attention import Matter
from fleetwatch.model.event import Entry
from fleetwatch.model.job import JOBS
from fleetwatch.model.mailbox import Mailbox
from fleetwatch.notify.postman import Postman
from fleetwatch.notify.sentences import sentence
from fleetwatch.policy import mail, matters
from fleetwatch.policy.jobs import standing as jobs
from fleetwatch.store.event_tail import EventTail
from fleetwatch.util.redaction import known_secrets, redact

_FIRST_LISTING = 60  # until then, what is on record may be left over from long ago
_SKIPPED_UNSAVED = 1000  # other fleets' events, which are cheaper to pass again than to note


class Reporter:
    def __init__(self, arbiter: Arbiter, world: World, configured: Collection[str]) -> None:
        """Given the `configured` fleets, it also speaks for those that have left the config."""
        self._arbiter, self._world, self._configured = arbiter, world, configured
        self._began = world.now()
        self._passed: dict[str, int] = {}  # by channel

    async def report(self, postman: Postman, more: Iterable[Matter], *, last_call: bool) -> None:
        arbiter, channel = self._arbiter, postman.channel
        box, read = await self._with_events(postman)
        has_tried = arbiter.state.failure and arbiter.state.tried_at >= self._began
        whole = arbiter.surveyed_at is not None and arbiter.state.failure is None
        if whole or has_tried or last_call or self._world.now() > self._began + _FIRST_LISTING:
            found = [*await self._matters(whole=whole), *more]
            at, name = self._world.clock(), arbiter.fleet.name
            box, news = mail.reviewed(
                box, found, channel.settings, name, at, known_secrets(), whole=whole
            )
            box = self._posted(postman, box, news)
        if box != postman.box or read > box.read + _SKIPPED_UNSAVED:
            await postman.keep(replace(box, read=read))
        self._passed[channel.name] = read

    async def _with_events(self, postman: Postman) -> tuple[Mailbox, int]:
        box, settings = postman.box, postman.channel.settings
        passed = self._passed.get(postman.channel.name, 0)
        tail = EventTail(self._world.store, max(box.read, passed))
        async for entries in tail:
            if ours := [entry for entry in entries if entry["fleet"] == postman.fleet]:
                news = [_told(entry) for entry in ours if mail.wants(settings, entry["event"])]
                box = self._posted(
                    postman, replace(box, read=tail.seq), news + await self._losses(ours)
                )
        return box, tail.seq

    def _posted(self, postman: Postman, box: Mailbox, news: list[Entry]) -> Mailbox:
        news = [each for each in news if mail.wants(postman.channel.settings, each["event"])]
        if news and postman.channel.pages:
            news = [each for each in news if mail.is_bad_news(each)]
        return mail.with_news(box, news, self._world.now())

    async def _losses(self, entries: list[Entry]) -> list[Entry]:
        if not (losses := [entry for entry in entries if matters.tells_of_loss(entry)]):
            return []
        records = await self._world.store.history.records([each["machine_id"] for each in losses])
        situation, at = self._arbiter.fleet_situation(), self._world.clock()
        found = (
            matters.of_loss(each, records.get(each["machine_id"]), situation) for each in losses
        )
        fleet, secrets = situation.fleet.name, known_secrets()
        return [mail.notice(loss, fleet, at, at.steady, secrets) for loss in found if loss]

    async def _matters(self, *, whole: bool) -> list[Matter]:
        arbiter, store = self._arbiter, self._world.store
        debts = await store.debts_outside(self._configured) if self._configured else []
        strays = await ledger.outside(store, self._configured) if self._configured else []
        papers = await store.papers(arbiter.fleet.name, JOBS)
        specs = {spec.name: spec for spec in arbiter.fleet.supervised}
        situation = arbiter.fleet_situation()
        found: list[Matter | None] = [
            *matters.of_listing(situation, listed=arbiter.listed),
            *map(matters.of_debt, debts),
            *map(matters.of_job, strays),
            *(matters.of_job(jobs.standing(job, specs.get(name))) for name, job in papers.items()),
        ]
        found += (
            matters.of_machine(record, arbiter.situation(record))
            for record in arbiter.records.values()
            if not record.departed and (whole or record.owed_start)
        )
        if whole:
            found += matters.of_fleet(situation)
            found += (
                matters.of_vacancy(vacancy, situation)
                for vacancy in arbiter.vacancies.values()
                if vacancy.successor not in arbiter.records
            )
        return [matter for matter in found if matter]


def _told(entry: Entry) -> Entry:
    return entry | {"text": redact(sentence(entry))}
