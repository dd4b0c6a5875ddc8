"""Fetch and read a queue's counts by worker."""

import json
import math
import re
from collections.abc import Mapping

from fleetwatch import shell
from fleetwatch.config.queue import Queue
from fleetwatch.model.text import plain, span
from fleetwatch.util.decoding import decode
from fleetwatch.util.redaction import redact

_LONGEST_LINE = 500
_LINE = re.compile(r'"?([^\s,;|"]+?)"?[\s,;|:=]+"?(\d{1,15}(?:\.\d+)?)"?')


class _Unreadable(Exception):
    pass


async def read(queue: Queue) -> Mapping[str, float] | str:
    try:
        text = await (_fetch(queue.url, queue.timeout) if queue.url else _run(queue))
        return parse(text, queue.path)
    except TimeoutError:
        return f"no answer in {span(queue.timeout)}"
    except (_Unreadable, OSError) as error:
        return plain(redact(str(error)))


def parse(text: str, path: str | None = None) -> dict[str, float]:
    """A JSON object of numbers, or lines of a name and a number."""
    text = text.lstrip("\ufeff").strip()
    if path or text.startswith(("{", "[")):
        return _from_json(text, path)
    counts: dict[str, float] = {}
    for number, line in enumerate(filter(None, map(str.strip, text.splitlines()))):
        if len(line) <= _LONGEST_LINE and (match := _LINE.fullmatch(line)):
            counts[match[1]] = counts.get(match[1], 0) + float(match[2])
        elif number > 0 or "\n" not in text:  # the first may be a heading
            raise _Unreadable(f'"{redact(line)[:80]}" is not a worker and a count')
    return counts


def _from_json(text: str, path: str | None) -> dict[str, float]:
    try:
        found = json.loads(text, parse_int=float)
    except (ValueError, RecursionError):
        raise _Unreadable("its answer is not whole JSON") from None
    for key in path.split(".") if path else ():
        if not isinstance(found, dict) or key not in found:
            raise _Unreadable(f'its answer has no "{key}"; check queue.path')
        found = found[key]
    if not isinstance(found, dict) or not all(
        isinstance(count, float) and 0 <= count < math.inf for count in found.values()
    ):
        raise _Unreadable('its answer is not like {"worker": 3}; set queue.path, or use a command')
    return found


async def _run(queue: Queue) -> str:
    assert queue.command
    ran = await shell.run(queue.command, queue.timeout, {})
    if ran.status is None:
        raise TimeoutError
    if ran.status:
        raise _Unreadable(f"its command exited {ran.status}: {redact(ran.err)[-300:]}")
    if len(ran.out) >= shell.KEPT_BYTES:
        raise _Unreadable("its answer is too long")
    return ran.out


async def _fetch(url: str, limit: float) -> str:
    import aiohttp  # only fleets with a queue URL pay for it

    body = bytearray()
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(limit), trust_env=True) as session,
            session.get(url, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise _Unreadable(f"its URL answered HTTP {response.status}")
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) >= shell.KEPT_BYTES:
                    raise _Unreadable("its answer is too long")
    except TimeoutError:
        raise
    except (aiohttp.ClientError, ValueError) as error:
        # Some of these quote the URL, which may hold a token.
        cause = (
            str(error) if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
        )
        raise _Unreadable(f"its URL could not be read: {cause}") from None
    return decode(bytes(body))
