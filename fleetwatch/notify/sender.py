"""Carry one fleet's messages to one channel, each at least once."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from uuid import uuid4

from fleetwatch.model.documents import DocumentWrite
from fleetwatch.model.moment import Moment
from fleetwatch.model.notifications import MAILBOXES, Mailbox
from fleetwatch.notify.channels import Channel
from fleetwatch.policy import notifications
from fleetwatch.util.log import log


@dataclass
class ChannelSender:
    channel: Channel
    fleet: str
    mailbox: Mailbox
    file: Callable[[Sequence[DocumentWrite]], Awaitable[object]]  # under the fleet's lease
    clock: Callable[[], Moment]
    is_sending: bool = False
    _said: set[str] = field(default_factory=set)

    @property
    def failure_message(self) -> str | None:
        return notifications.dead_channel_message(
            self.mailbox, self.channel.name, self.channel.settings
        )

    def has_work(self, *, is_final: bool = False) -> bool:
        mailbox, now = self.mailbox, self.clock().steady
        if mailbox.outgoing:
            return now >= mailbox.retry_at
        return notifications.is_digest_due(mailbox, self.channel.settings, now, is_final=is_final)

    async def save(self, mailbox: Mailbox) -> None:
        await self.file([MAILBOXES.put(self.channel.name, mailbox)])
        self.mailbox = mailbox

    async def deliver(self, seconds: float | None = None, *, is_final: bool = False) -> None:
        """Send all that is due, giving each message so many seconds."""
        while self.has_work(is_final=is_final):
            mailbox, at = self.mailbox, self.clock()
            if mailbox.outgoing is None:
                mailbox = notifications.seal_message(mailbox, str(uuid4()), self.fleet, at)
            # Stored first: a repeat then has the same id, and one without the lease stops here.
            await self.save(replace(mailbox, tried_at=at.steady))
            self.is_sending = True
            try:
                await self._send(seconds)
            finally:
                self.is_sending = False
            if self.mailbox.setback:
                return

    async def _send(self, seconds: float | None) -> None:
        mailbox, channel = self.mailbox, self.channel
        assert mailbox.outgoing
        failure = await channel.send(mailbox.outgoing, seconds)
        now = self.clock().steady
        if failure is None:
            await self.save(notifications.note_delivered(mailbox, channel.settings, now))
            if mailbox.setback:
                self._say(logging.WARNING, f"notifications to {channel.name} work again")
            self._said.clear()
            return
        await self.save(
            notifications.note_undelivered(mailbox, failure.problem, failure.retry_after, now)
        )
        if not mailbox.setback:
            said = f"a notification to {channel.name} will be tried again: {failure.problem}"
            self._say(logging.WARNING, said)

    def log_failure(self) -> None:
        if self.failure_message:
            self._say(logging.ERROR, self.failure_message)

    def _say(self, level: int, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.log(level, "fleet %s: %s", self.fleet, text, fleet=self.fleet)
