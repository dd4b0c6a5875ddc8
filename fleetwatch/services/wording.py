"""Text that several commands print."""

import unicodedata
from collections.abc import Sequence

from fleetwatch import clouds
from fleetwatch.model.machine import Machine, Power
from fleetwatch.util.text import plural


def count_machines(machines: Sequence[Machine]) -> str:
    if not any(map(clouds.is_in_a_cloud, machines)):
        return plural(len(machines), "host")  # nothing more is known of them
    spot = sum(machine.spot for machine in machines)
    gpu = sum(machine.has_gpu for machine in machines)
    running = sum(machine.power is Power.RUNNING for machine in machines)
    return f"{plural(len(machines), 'machine')}: {spot:,} spot, {gpu:,} GPU, {running:,} running"


def printable_line(line: str) -> str:
    """A line of a guest's output, with no control character for a terminal to obey.

    If a progress bar redrew the line, only its last state is kept.
    """
    line = line.rstrip("\r").rpartition("\r")[2]
    if line.isprintable():
        return line
    return "".join(
        "?" if char != "\t" and unicodedata.category(char)[0] == "C" else char for char in line
    )


def split_hint(message: str, fallback: str = "", *, in_sentences: bool = False) -> tuple[str, str]:
    """Split a plain-text message into its cause and its hint.

    Findings, log lines and delivery failures read "cause; hint". The errors of the store and the
    config are in sentences: "Cause. Hint." Where an error has these fields, use them instead.
    """
    cause, separator, hint = message.partition(". ") if in_sentences else message.rpartition("; ")
    return (cause, hint) if cause and separator else (message, fallback)
