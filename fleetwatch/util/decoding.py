"""Turn a user's file into text, whether it was saved as UTF-8, UTF-16 or UTF-32.

The standard library's detector goes by the byte-order mark, or by the NULs among the first four
bytes. Statistical detectors take some ASCII tokens for UTF-16, and give up on one stray byte.
"""

import json
import re

# A log that was truncated while it was being written begins with a run of NULs.
_HOLE = re.compile(rb"\A\0{4,}")


def encoding_of(start: bytes) -> str:
    """The codec for a file that begins so. It drops the byte-order mark."""
    return json.detect_encoding(_HOLE.sub(b"", start))


def decode(raw: bytes, errors: str = "replace") -> str:
    return raw.decode(encoding_of(raw), errors)
