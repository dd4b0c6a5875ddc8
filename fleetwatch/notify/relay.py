"""Send through Apprise, which blocks, and so gets a thread that nothing has to wait for."""

import asyncio
import logging
import re
import threading
from importlib.util import find_spec
from typing import Any

from fleetwatch.model.mailbox import Message
from fleetwatch.notify import message as wording
from fleetwatch.notify.http import Undelivered, refusal
from fleetwatch.util.threads import DaemonThreads

TIME_LIMIT = 20.0
MISSING = "it needs Apprise 2.4 or later; run: pip install --upgrade 'fleetwatch[apprise]'"
_UNKNOWN = "Apprise does not understand its URL; compare it with Apprise's page for the service"
_REFUSED = "it could not be reached, or refused the message; `apprise -vv -b test URL` says more"
_STATUS = re.compile(r"\berror=([3-5]\d\d)\b")
_LOADING = threading.Lock()


def is_installed() -> bool:
    return find_spec("apprise") is not None


async def send(url: str, message: Message, seconds: float = TIME_LIMIT) -> Undelivered | None:
    try:
        async with asyncio.timeout(seconds):
            problem = await DaemonThreads("apprise", 1).run(lambda: _send(url, message))
    except TimeoutError:
        problem = f"it did not answer in {seconds:g} s"
    return Undelivered(problem) if problem else None


def service(url: str) -> Any:
    """Apprise's plugin for the URL, or None."""
    with _LOADING:
        import apprise

        # Its log quotes URLs and payloads.
        logging.getLogger("apprise").propagate = False
        asset = apprise.AppriseAsset(async_mode=False, image_url_mask="", image_url_logo="")
        asset.app_id = asset.app_desc = "fleetwatch"
        plugin = apprise.Apprise.instantiate(url, asset=asset)
    if plugin is not None:
        if not hasattr(plugin, "redirects"):
            raise ImportError("too old to refuse a redirect")
        plugin.redirects = False
    return plugin


def _send(url: str, message: Message) -> str | None:
    said: list[str] = []
    try:
        if (plugin := service(url)) is None:
            return _UNKNOWN
        import apprise

        if getattr(plugin, "dedup", True) is None:
            plugin.dedup = message.id  # a repeat then opens no second incident
        title, room = wording.title(message), plugin.body_maxlen
        kinds = apprise.NotifyType
        sent = apprise.Apprise(plugin, asset=plugin.asset).notify(
            wording.text(message, room - len(title) - 4),  # some services join the two
            title,
            kinds.FAILURE if wording.needs_attention(message) else kinds.INFO,
            body_format=apprise.NotifyFormat.TEXT,
            log_callback=lambda entry, _: said.append(entry.message),
        )
    except ImportError:
        return MISSING
    except Exception as error:  # of any of a hundred plugins, and its text may hold the URL
        return f"Apprise failed with {type(error).__name__}"
    if sent:
        return None
    status = _STATUS.search(" ".join(said))
    return refusal(int(status[1])) if status else _REFUSED
