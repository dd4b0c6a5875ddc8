"""Replace what identifies an account or a machine, so that its data can be shown to strangers.

In structured data a text is replaced unless its key is known to be harmless. Free text cannot be
treated so: there, every text that was replaced elsewhere is replaced too, and so is whatever has
the shape of an id, an address or a secret. One value always gets the same alias.
"""

import ipaddress
import re
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any

from fleetwatch.util.redaction import redact

_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)?")
_PATH = re.compile(r"/subscriptions/[^\s'\"]*[^\s'\".,]", re.IGNORECASE)
_SHAPES = {  # the first that matches wins; where there is a group, only that is replaced
    "text": r"<(?:\w*serial\w*|pdi|process_name|\w*guid|clusterUuid)>([^<]+)",
    "quoted": r"(?<!\w)'([^'\n]{1,300})'(?!\w)",  # how errors name a caller, a scope or a policy
    "process": r"\b(?:name|comm)[=:] ?([^\s,]+)",  # in the kernel's log
    "arn": r"\barn:[^\s\"',]+",
    "url": r"\b[a-z]{2,8}://[^\s\"'<]+",
    "user": r"[\w.+-]{1,64}@[\w.-]+",
    "id": r"(?i:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{12,}\b)"
    r"|\b[a-z]{1,8}-(?=[a-z]*\d)[0-9a-z]{8,17}\b",
    "address": r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)|\bip(?:-\d{1,3}){4}[\w.-]*"
    r"|\b(?:[0-9a-fA-F]{2}[:-]){5}[0-9a-fA-F]{2}\b",
    "host": r"\b(?:[a-z0-9-]{1,63}\.){2,8}[a-z]{2,12}\b(?!/)",
    "path": r"(?i)(?<![\w<}/.])(?:[\w.-]{1,99}:)?/(?!subscriptions/)[\w.@-][\w./@-]*",
    "ipv6": r"(?i)(?<!\w)(?:[0-9a-f]{1,4}(?::[0-9a-f]{1,4}){7}"
    r"|(?:[0-9a-f]{1,4}(?::[0-9a-f]{1,4}){0,6})?::(?:[0-9a-f]{1,4}(?::[0-9a-f]{1,4}){0,6})?)(?!\w)",
}
_ALIAS = r"\{[a-z0-9]+-\d+\}"
_KEPT = rf"{_ALIAS}|</?\w+>"  # and the tags of XML
_SHORTEST_IN_PROSE = 3  # a shorter text from the cloud is more likely a word than a name


class Anonymizer:
    """Call `learn` on every document first, so that `text` knows all the names in them."""

    def __init__(self, public_keys: Collection[str], names: Iterable[str]) -> None:
        self._public_keys = public_keys
        self._aliases: dict[str, str] = {}
        self._names = {name.lower() for name in names if name}
        self._known: re.Pattern[str] | None = None

    def learn(self, value: Any, key: str = "") -> None:
        """Note the texts that `data` would replace."""
        self._known = None
        if isinstance(value, dict):
            for inner, item in value.items():
                self.learn(item, "" if key.lower() == "tags" else inner)
        elif isinstance(value, list):
            for item in value:
                self.learn(item, key)
        elif isinstance(value, str) and not self._is_public(key, value):
            names = _names_in(value) if _PATH.fullmatch(value) else [value]
            self._names.update(
                name.lower() for name in names if _SHORTEST_IN_PROSE <= len(name) <= 200
            )

    def data(self, value: Any, key: str = "") -> Any:
        """A cloud's answer, with its shape, numbers, times and codes kept."""
        if isinstance(value, dict) and key.lower() == "tags":
            return {self._alias(tag): self._alias(str(item)) for tag, item in value.items()}
        if isinstance(value, dict):
            return {self._key(inner): self.data(item, inner) for inner, item in value.items()}
        if isinstance(value, list):
            return [self.data(item, key) for item in value]
        if isinstance(value, datetime):
            return value.isoformat()
        if not isinstance(value, str) or not value or _TIME.fullmatch(value):
            return value
        if _PATH.fullmatch(value):
            return self._path(value)
        if not self._is_public(key, value) or value.lower() in self._names:
            return self._alias(value)
        # A code stays whole, even if a part of it happens to be some tag's value.
        return self.text(value) if " " in value else self.shapes(value)

    def shapes(self, text: str) -> str:
        """Replace secrets, and whatever looks like an id, an address or a path."""
        text = redact(_PATH.sub(lambda path: self._path(path[0]), text))
        for kind, shape in _SHAPES.items():
            text = self._replace(kind, shape, text)
        return text

    def text(self, text: str) -> str:
        """Replace the shapes, and every name that is known."""
        text = self.shapes(text)
        if self._known is None:
            known = self._names | {part for name in self._names for part in self._remains(name)}
            names = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
            self._known = re.compile(rf"{_KEPT}|(?<![a-z\d])({names or '$^'})(?![a-z\d])", re.I)
        return self._known.sub(lambda name: self._alias(name[1]) if name[1] else name[0], text)

    def _remains(self, name: str) -> list[str]:
        """What is left of a name, a part of which has the shape of an id or an address."""
        parts = (part.strip("-_.:/@ ") for part in re.split(_ALIAS, self.shapes(name)))
        return [part for part in parts if len(part) >= _SHORTEST_IN_PROSE]

    def _is_public(self, key: str, value: str) -> bool:
        return key in self._public_keys or key.lower() == "message" or bool(_TIME.fullmatch(value))

    def _key(self, key: str) -> str:
        return key if key.isalnum() else self._alias(key)  # some maps are keyed by ids

    def _replace(self, kind: str, shape: str, text: str) -> str:
        def alias(found: re.Match[str]) -> str:
            value = found[found.lastindex or 0]
            if re.search(_ALIAS, value) or (kind == "ipv6" and not _is_address(value)):
                return found[0]
            start, end = (at - found.start() for at in found.span(found.lastindex or 0))
            return found[0][:start] + self._alias(value, kind) + found[0][end:]

        return re.sub(shape, alias, text)

    def _path(self, path: str) -> str:
        names = set(_names_in(path))
        return "/".join(self._alias(part) if part in names else part for part in path.split("/"))

    def _alias(self, value: str, kind: str = "text") -> str:
        return self._aliases.setdefault(value.lower(), f"{{{kind}-{len(self._aliases) + 1}}}")


def _names_in(path: str) -> list[str]:
    """A resource's path is pairs of a kind and a name. After `providers` comes a namespace."""
    parts = path.strip("/").split("/")
    pairs = zip(parts[::2], parts[1::2], strict=False)
    return [name for kind, name in pairs if kind.lower() != "providers"]


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
