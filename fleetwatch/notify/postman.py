"""Carry one fleet's messages to one channel, each at least once."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from uuid import uuid4

from fleetwatch.model.mailbox import MAILBOXES, Mailbox
from fleetwatch.model.moment import Moment
from fleetwatch.model.papers import Filing
from fleetwatch.notify.channels import Channel
from fleetwatch.policy import mail
from fleetwatch.util.log import log


@dataclass
class Postman:
    channel: Channel
    fleet: str
    box: Mailbox
    file: Callable[[Sequence[Filing]], Awaitable[object]]  # under the fleet's lease
    clock: Callable[[], Moment]
    is_sending: bool = False
    _said: set[str] = field(default_factory=set)

    @property
    def obituary(self) -> str | None:
        return mail.obituary(self.box, self.channel.name, self.channel.settings)

    def has_work(self, *, last_call: bool = False) -> bool:
        box, now = self.box, self.clock().steady
        if box.outgoing:
            return now >= box.retry_at
        return mail.is_ready(box, self.channel.settings, now, last_call=last_call)

    async def keep(self, box: Mailbox) -> None:
        await self.file([MAILBOXES.put(self.channel.name, box)])
        self.box = box

    async def deliver(self, seconds: float | None = None, *, last_call: bool = False) -> None:
        """Send all that is due, giving each message so many seconds."""
        while self.has_work(last_call=last_call):
            box, at = self.box, self.clock()
            if box.outgoing is None:
                box = mail.sealed(box, str(uuid4()), self.fleet, at)
            # Stored first: a repeat then has the same id, and one without the lease stops here.
            await self.keep(replace(box, tried_at=at.steady))
            self.is_sending = True
            try:
                await self._send(seconds)
            finally:
                self.is_sending = False
            if self.box.setback:
                return

    async def _send(self, seconds: float | None) -> None:
        box, channel = self.box, self.channel
        assert box.outgoing
        failure = await channel.send(box.outgoing, seconds)
        now = self.clock().steady
        if failure is None:
            await self.keep(mail.delivered(box, channel.settings, now))
            if box.setback:
                self._say(logging.WARNING, f"notifications to {channel.name} work again")
            self._said.clear()
            return
        await self.keep(mail.undelivered(box, failure.problem, failure.retry_after, now))
        if not box.setback:
            said = f"a notification to {channel.name} will be tried again: {failure.problem}"
            self._say(logging.WARNING, said)

    def mourn(self) -> None:
        if self.obituary:
            self._say(logging.ERROR, self.obituary)

    def _say(self, level: int, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.log(level, "fleet %s: %s", self.fleet, text, fleet=self.fleet)
