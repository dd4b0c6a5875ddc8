"""From a file's bytes to clean text, a block at a time, however it was saved or pasted."""

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from fleetwatch.util.decoding import encoding_of

BLOCK = 1 << 20
_OVERLAP = 256  # longer than any phrase that we look for
_SAMPLE = 8192
_PACKED = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9", b"PK\x03\x04")
# A crash leaves one long run of NULs in a log, which is text all the same.
_CONTROL = re.compile(r"\x00+|[\x01-\x06\x0e-\x19\x1c-\x1f]")
_ESCAPE = re.compile(
    r"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,400}(?:\x07|\x1b\\)|\(?[0-Z\\])"
)
_QUOTING = re.compile(r"^(?:> ?)++", re.MULTILINE)
_REPLACEMENTS = (
    ("\r\n", "\n"),
    ("\r", "\n"),
    ("\N{NO-BREAK SPACE}", " "),
    *((invisible, "") for invisible in "\x00\x1a\ufeff\u200b"),
)


class NotText(Exception):
    """The message completes "the file ..."."""


def blocks(file: BinaryIO) -> Iterator[str]:
    """Each ends with a line, unless the file ends otherwise or the line outgrows a block."""
    pending = ""
    for text in _decoded(file):
        pending += text
        end = max(pending.rfind("\n"), pending.rfind("\r")) + 1
        if end:
            yield _clean(pending[:end])
            pending = pending[end:]
        elif len(pending) > BLOCK:
            yield _clean(pending)
            pending = "..." + pending[-_OVERLAP:]  # the dots keep it from passing for a new line
    if pending:
        yield _clean(pending)


def lines_with(keywords: Iterable[str], block: str) -> list[str]:
    """The block's first and last lines, and those with a keyword. Far quicker than a regex."""
    starts = {0, block.rstrip("\n").rfind("\n") + 1}
    block += "\n"
    for keyword in keywords:
        at = block.find(keyword)
        while at >= 0:
            starts.add(block.rfind("\n", 0, at) + 1)
            at = block.find(keyword, block.index("\n", at))
    return [block[start : block.index("\n", start)] for start in sorted(starts)]


def _decoded(file: BinaryIO) -> Iterator[str]:
    data = file.read(BLOCK)
    if data.startswith(_PACKED):
        raise NotText("is compressed, or a workbook; unpack it, or save it as CSV")
    encoding = encoding_of(data)
    if _is_binary(data[:_SAMPLE], encoding):
        raise NotText("is binary, not text")
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    while data:
        yield decoder.decode(data)
        data = file.read(BLOCK)
    yield decoder.decode(b"", final=True)


def _is_binary(sample: bytes, encoding: str) -> bool:
    text = sample.decode(encoding, "replace")
    oddities = len(_CONTROL.findall(text))
    if not encoding.startswith("utf-8"):  # only there does a log have stray bytes
        oddities += text.count("\N{REPLACEMENT CHARACTER}")
    return oddities > 1 + len(text) / 100


def _clean(text: str) -> str:
    for old, new in _REPLACEMENTS:
        if old[0] in text:
            text = text.replace(old, new)
    if "\x1b" in text:
        text = _ESCAPE.sub("", text)
    if text.startswith(">") or "\n>" in text:
        text = _QUOTING.sub("", text)
    return text
