"""The [[notify]] tables as places to send to, each under a name that gives no secret away."""

import asyncio
import os
import re
import time
from collections import Counter
from dataclasses import dataclass
from urllib.parse import urlsplit
from uuid import uuid4

from fleetwatch.config.notify import Notify, check_url
from fleetwatch.config.settings import Config
from fleetwatch.model.event import timestamp
from fleetwatch.model.mailbox import Bundle, Message
from fleetwatch.notify import http, relay
from fleetwatch.notify import message as wording
from fleetwatch.notify.http import Undelivered
from fleetwatch.util.decoding import decode

# https URLs that want their own service's body, by host.
_NATIVE = {
    "slack": re.compile(r"hooks\.slack(-gov)?\.com"),
    "teams": re.compile(r".+\.(logic\.azure\.\w+|(power|apps)platform(\.[\w-]+){1,3})"),
}
_PAGERS = {"pagerduty", "pagertree", "opsgenie", "jira", "splunk", "victorops", "spike"}
_LONGEST_FILE = 1 << 14


class NoUrl(Exception):
    """Its text is safe to show."""


@dataclass(frozen=True, slots=True)
class Channel:
    name: str
    settings: Notify

    def url(self) -> str:
        """Read anew each time, so that a rotated secret needs no restart."""
        settings = self.settings
        if settings.url_file:
            place = f"the file {settings.url_file}"
            try:
                with open(settings.url_file, "rb") as file:
                    raw = file.read(_LONGEST_FILE)
            except OSError as error:
                raise NoUrl(f"{place} cannot be read: {error.strerror}") from None
            text = decode(raw).lstrip("\ufeff")
        elif settings.url_env:
            place, text = f"the variable {settings.url_env}", os.environ.get(settings.url_env, "")
        else:
            return settings.url or ""
        if not text.strip():
            raise NoUrl(f"{place} holds nothing; put the URL there, for the service too")
        try:
            return check_url(text.strip())
        except ValueError as error:
            raise NoUrl(f"what {place} holds {error}") from None

    @property
    def pages(self) -> bool:
        """Whether any message opens an incident."""
        try:
            return service_of(self.url()) in _PAGERS
        except NoUrl:
            return False

    def covers(self, fleet: str) -> bool:
        return not self.settings.fleets or fleet in self.settings.fleets

    def flaw(self) -> str | None:
        """What can be seen to be wrong without sending."""
        try:
            lacks_apprise = service_of(self.url()) != "webhook" and not relay.is_installed()
        except NoUrl as error:
            return str(error)
        return relay.MISSING if lacks_apprise else None

    async def send(self, message: Message, seconds: float | None = None) -> Undelivered | None:
        try:
            url = self.url()
        except NoUrl as error:
            return Undelivered(str(error))
        if service_of(url) == "webhook":
            return await http.request(url, wording.body(message), seconds or http.TIME_LIMIT)
        return await relay.send(url, message, seconds or relay.TIME_LIMIT)


def service_of(url: str) -> str:
    scheme = url.partition(":")[0].lower()
    if scheme not in ("http", "https"):
        return scheme
    host = urlsplit(url).hostname or ""
    return next((name for name, hosts in _NATIVE.items() if hosts.fullmatch(host)), "webhook")


def configured(config: Config) -> list[Channel]:
    seen: Counter[str] = Counter()
    channels = []
    for settings in config.notify:
        name = _name(settings)
        seen[name] += 1
        name = name if seen[name] == 1 else f"{name} ({seen[name]})"
        channels.append(Channel(name, settings))
    return channels


async def send_test(config: Config) -> list[tuple[str, str | None]]:
    """Each channel's name, and its problem if it has one."""
    now = timestamp(time.time())
    event = {"event": "test", "ts": now, "text": "This is a test. Nothing needs attention."}
    message = Message(str(uuid4()), now, None, Bundle({"test": 1}, (event,)))
    channels = configured(config)
    failures = await asyncio.gather(*(channel.send(message) for channel in channels))
    return [
        (channel.name, failure.problem if failure else None)
        for channel, failure in zip(channels, failures, strict=True)
    ]


def _name(settings: Notify) -> str:
    if settings.name:
        return settings.name
    if settings.url is None:
        return settings.url_file.name if settings.url_file else f"{settings.url_env}"
    if (service := service_of(settings.url)) != "webhook":
        return service
    # Some services keep the secret in a subdomain.
    host = urlsplit(settings.url).hostname or ""
    return f"webhook at {host if host[-1].isdigit() else '.'.join(host.split('.')[-2:])}"
