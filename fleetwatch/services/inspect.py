"""`inspect`: judge a saved file."""

import sys
from collections.abc import Sequence

from fleetwatch.guest import saved
from fleetwatch.guest.saved import NotText
from fleetwatch.model.health import Finding
from fleetwatch.policy.saved import diagnose_saved
from fleetwatch.services import UsageError
from fleetwatch.util.text import plain


def judge_file(path: str, columns: Sequence[str]) -> list[Finding]:
    name = "standard input" if path == "-" else plain(path)
    if path == "-" and sys.__stdin__ is None:
        raise UsageError("standard input is closed")
    try:
        with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
            report = saved.read_saved_file(file, columns)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    except NotText as error:
        raise UsageError(f"{name} {error}") from None
    # The output of `nvidia-smi --loop` repeats a finding in every reading.
    return list(
        {(finding.code, finding.message): finding for finding in diagnose_saved(report)}.values()
    )
