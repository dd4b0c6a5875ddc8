"""Send notifications to channels: to a webhook over HTTP, or to any other service through Apprise.

When to send is decided in `policy/alerts.py` and `policy/notifications.py`. A channel's URL is a
secret, and libraries quote it in their errors, so their error text is never kept.
"""

import asyncio
import logging
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

from fleetwatch import __version__
from fleetwatch.config.notify import NotifySettings, check_url
from fleetwatch.config.settings import Config
from fleetwatch.model.documents import DocumentWrite
from fleetwatch.model.events import timestamp
from fleetwatch.model.moment import Moment
from fleetwatch.model.notifications import MAILBOXES, Digest, Mailbox, Message
from fleetwatch.notify import messages
from fleetwatch.policy import notifications
from fleetwatch.util.aio import DaemonThreads
from fleetwatch.util.backoff import parse_retry_after
from fleetwatch.util.log import log
from fleetwatch.util.text import decode

APPRISE_MISSING = "it needs Apprise 2.4 or later; run: pip install --upgrade 'fleetwatch[apprise]'"

_HTTP_TIMEOUT = 10.0
_APPRISE_TIMEOUT = 20.0
_LONGEST_RETRY_AFTER = 3600
_LONGEST_URL_FILE = 1 << 14
# The hosts of services that take an https URL, but need a body in their own format.
_SERVICE_HOSTS = {
    "slack": re.compile(r"hooks\.slack(-gov)?\.com"),
    "teams": re.compile(r".+\.(logic\.azure\.\w+|(power|apps)platform(\.[\w-]+){1,3})"),
}
_PAGERS = {"pagerduty", "pagertree", "opsgenie", "jira", "splunk", "victorops", "spike"}

_APPRISE_UNKNOWN_URL = (
    "Apprise does not understand its URL; compare it with Apprise's page for the service"
)
_APPRISE_REFUSED = (
    "it could not be reached, or refused the message; `apprise -vv -b test URL` says more"
)
_APPRISE_STATUS = re.compile(r"\berror=([3-5]\d\d)\b")
_APPRISE_LOADING = threading.Lock()


@dataclass(frozen=True, slots=True)
class Undelivered:
    """Why a message or a ping did not arrive, in words that are safe to show."""

    problem: str
    retry_after: float = 0


class NoUrl(Exception):
    """A channel's URL cannot be read. The text is safe to show."""


@dataclass(frozen=True, slots=True)
class Channel:
    """One [[notify]] table, with a name that reveals no secret."""

    name: str
    settings: NotifySettings

    def url(self) -> str:
        """The URL, read again each time, so that a rotated secret needs no restart."""
        settings = self.settings
        if settings.url_file:
            place = f"the file {settings.url_file}"
            try:
                with open(settings.url_file, "rb") as file:
                    raw = file.read(_LONGEST_URL_FILE)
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
    def is_pager(self) -> bool:
        """Whether this is a paging service, where every message opens an incident."""
        try:
            return service_of(self.url()) in _PAGERS
        except NoUrl:
            return False

    def covers(self, fleet: str) -> bool:
        return not self.settings.fleets or fleet in self.settings.fleets

    def flaw(self) -> str | None:
        """A problem with the channel that can be found without sending anything."""
        try:
            lacks_apprise = service_of(self.url()) != "webhook" and not _has_apprise()
        except NoUrl as error:
            return str(error)
        return APPRISE_MISSING if lacks_apprise else None

    async def send(self, message: Message, seconds: float | None = None) -> Undelivered | None:
        try:
            url = self.url()
        except NoUrl as error:
            return Undelivered(str(error))
        if service_of(url) == "webhook":
            return await http_request(url, messages.webhook_body(message), seconds or _HTTP_TIMEOUT)
        return await _send_by_apprise(url, message, seconds or _APPRISE_TIMEOUT)


@dataclass
class ChannelSender:
    """Delivers one fleet's messages to one channel, each at least once."""

    channel: Channel
    fleet: str
    mailbox: Mailbox
    write: Callable[[Sequence[DocumentWrite]], Awaitable[object]]  # under the fleet's lease
    clock: Callable[[], Moment]
    is_sending: bool = False
    _logged: set[str] = field(default_factory=set)  # the lines logged since the last delivery

    @property
    def failure_message(self) -> str | None:
        """The message to show a person if the channel keeps failing."""
        return notifications.dead_channel_message(
            self.mailbox, self.channel.name, self.channel.settings
        )

    def has_work(self, *, is_final: bool = False) -> bool:
        mailbox, now = self.mailbox, self.clock().steady
        if mailbox.outgoing:
            return now >= mailbox.retry_at
        return notifications.is_digest_due(mailbox, self.channel.settings, now, is_final=is_final)

    async def save(self, mailbox: Mailbox) -> None:
        await self.write([MAILBOXES.put(self.channel.name, mailbox)])
        self.mailbox = mailbox

    async def deliver(self, seconds: float | None = None, *, is_final: bool = False) -> None:
        """Send every message that is due, allowing `seconds` for each."""
        while self.has_work(is_final=is_final):
            mailbox, at = self.mailbox, self.clock()
            if mailbox.outgoing is None:
                mailbox = notifications.seal_message(mailbox, str(uuid4()), self.fleet, at)
            # Store before sending, so that a resend has the same id, and so that a process that has
            # lost the lease stops here.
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
                self._log_once(logging.WARNING, f"notifications to {channel.name} work again")
            self._logged.clear()
            return
        await self.save(
            notifications.note_undelivered(mailbox, failure.problem, failure.retry_after, now)
        )
        if not mailbox.setback:
            text = f"a notification to {channel.name} will be tried again: {failure.problem}"
            self._log_once(logging.WARNING, text)

    def log_failure(self) -> None:
        if self.failure_message:
            self._log_once(logging.ERROR, self.failure_message)

    def _log_once(self, level: int, text: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            log.log(level, "fleet %s: %s", self.fleet, text, fleet=self.fleet)


def configured_channels(config: Config) -> list[Channel]:
    seen: Counter[str] = Counter()
    channels = []
    for settings in config.notify:
        name = _channel_name(settings)
        seen[name] += 1
        name = name if seen[name] == 1 else f"{name} ({seen[name]})"
        channels.append(Channel(name, settings))
    return channels


async def send_test(config: Config) -> list[tuple[str, str | None]]:
    """Send a test message. Returns each channel's name, and its problem if it has one."""
    now = timestamp(time.time())
    event = {"event": "test", "ts": now, "text": "This is a test. Nothing needs attention."}
    message = Message(str(uuid4()), now, None, Digest({"test": 1}, (event,)))
    channels = configured_channels(config)
    failures = await asyncio.gather(*(channel.send(message) for channel in channels))
    return [
        (channel.name, failure.problem if failure else None)
        for channel, failure in zip(channels, failures, strict=True)
    ]


def service_of(url: str) -> str:
    """The URL's service: "webhook" for our own JSON, or else one that Apprise sends to."""
    scheme = url.partition(":")[0].lower()
    if scheme not in ("http", "https"):
        return scheme
    host = urlsplit(url).hostname or ""
    return next(
        (name for name, hosts in _SERVICE_HOSTS.items() if hosts.fullmatch(host)), "webhook"
    )


def _channel_name(settings: NotifySettings) -> str:
    """The configured name, or else one made from the settings that are not secret."""
    if settings.name:
        return settings.name
    if settings.url is None:
        return settings.url_file.name if settings.url_file else f"{settings.url_env}"
    if (service := service_of(settings.url)) != "webhook":
        return service
    # Some services keep the secret in a subdomain.
    host = urlsplit(settings.url).hostname or ""
    is_address = host[-1].isdigit()
    return f"webhook at {host if is_address else '.'.join(host.split('.')[-2:])}"


# HTTP


async def http_request(
    url: str, body: dict[str, Any] | None = None, seconds: float = _HTTP_TIMEOUT
) -> Undelivered | None:
    """POST the body, or GET if there is none. No redirect is followed, and no reply is read."""
    # Imported late: it would be a tenth of the start-up time of a sweep that sends nothing.
    import aiohttp

    headers = {"User-Agent": f"fleetwatch/{__version__}"}
    if body:
        headers["Idempotency-Key"] = body["id"]
    limit = aiohttp.ClientTimeout(total=seconds)
    try:
        async with (
            aiohttp.ClientSession(timeout=limit, trust_env=True, headers=headers) as session,
            session.request(
                "POST" if body else "GET", url, json=body, allow_redirects=False
            ) as reply,
        ):
            if 200 <= reply.status < 300:
                return None
            wait = parse_retry_after(reply.headers.get("Retry-After")) or 0
            return Undelivered(_describe_status(reply.status), min(wait, _LONGEST_RETRY_AFTER))
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return Undelivered(_describe_error(error, seconds))


def _describe_status(status: int) -> str:
    if 300 <= status < 400:
        return f"it answered {status}, a redirect, which is never followed; use the final URL"
    if status in (401, 403, 404, 410):
        return f"it answered {status}; check the URL, which may have been revoked"
    return f"it answered {status}"


def _describe_error(error: Exception, seconds: float) -> str:
    import aiohttp

    match error:
        case TimeoutError():
            return f"it did not answer in {seconds:g} s"
        case aiohttp.ClientConnectorCertificateError():
            return "its certificate is not trusted; for a private authority, set SSL_CERT_FILE"
        case aiohttp.ClientSSLError():
            return "TLS failed; check that it serves https on that port"
        case OSError(errno=int(number)) if number > 0:
            return f"it cannot be reached: {os.strerror(number)}"
        case aiohttp.ClientConnectorError():
            return "its host cannot be found or reached; check the URL and DNS"
        case ValueError():
            return "its URL is malformed; check it"
    return f"the connection was lost ({type(error).__name__})"


# Apprise


def _has_apprise() -> bool:
    return find_spec("apprise") is not None


async def _send_by_apprise(
    url: str, message: Message, seconds: float = _APPRISE_TIMEOUT
) -> Undelivered | None:
    """Apprise blocks, so it runs on a daemon thread, which can be abandoned at a timeout."""
    try:
        async with asyncio.timeout(seconds):
            problem = await DaemonThreads("apprise", 1).run(lambda: _call_apprise(url, message))
    except TimeoutError:
        problem = f"it did not answer in {seconds:g} s"
    return Undelivered(problem) if problem else None


def apprise_plugin(url: str) -> Any:
    """Apprise's plugin for the URL, or None."""
    with _APPRISE_LOADING:
        import apprise

        # Apprise's log quotes URLs and payloads.
        logging.getLogger("apprise").propagate = False
        asset = apprise.AppriseAsset(async_mode=False, image_url_mask="", image_url_logo="")
        asset.app_id = asset.app_desc = "fleetwatch"
        plugin = apprise.Apprise.instantiate(url, asset=asset)
    if plugin is not None:
        if not hasattr(plugin, "redirects"):
            raise ImportError("too old to refuse a redirect")
        plugin.redirects = False
    return plugin


def _call_apprise(url: str, message: Message) -> str | None:
    """Returns the problem, if there is one."""
    logged: list[str] = []
    try:
        if (plugin := apprise_plugin(url)) is None:
            return _APPRISE_UNKNOWN_URL
        import apprise

        if getattr(plugin, "dedup", True) is None:
            plugin.dedup = message.id  # so that a resend opens no second incident
        title, room = messages.message_title(message), plugin.body_maxlen
        kinds = apprise.NotifyType
        sent = apprise.Apprise(plugin, asset=plugin.asset).notify(
            messages.message_text(message, room - len(title) - 4),  # some services join the two
            title,
            kinds.FAILURE if messages.needs_attention(message) else kinds.INFO,
            body_format=apprise.NotifyFormat.TEXT,
            log_callback=lambda entry, _: logged.append(entry.message),
        )
    except ImportError:
        return APPRISE_MISSING
    except Exception as error:  # plugins can raise anything, and the text may hold the URL
        return f"Apprise failed with {type(error).__name__}"
    if sent:
        return None
    status = _APPRISE_STATUS.search(" ".join(logged))
    return _describe_status(int(status[1])) if status else _APPRISE_REFUSED
