"""Read the text that Slurm's commands print.

Text, because `scontrol` has no JSON in 22.05, and the JSON of later versions keeps changing shape.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from fleetwatch.config.hosts import expand_hosts
from fleetwatch.model.slurm import SlurmJob, SlurmNode
from fleetwatch.util.text import plain

_FIELD = re.compile(r"(?<!\S)(\w+)=(\S*)")
_FREE_TEXT = re.compile(r"^ +(?:Reason|Comment|Extra|OS)=.*", re.MULTILINE)
_REASON = re.compile(r"^ +Reason=(.*?)(?: \[[^\[\]]*@[^\[\]]*\])?$", re.MULTILINE)
_SETTING = re.compile(r"^(Suspend\w+) += (.*)$", re.MULTILINE)
_POWER_FLAGS = {"CLOUD", "POWER_DOWN", "POWERING_DOWN", "POWERED_DOWN", "POWERING_UP"}
_UNSET = ("(null)", "N/A", "None")


def parse_nodes(text: str) -> list[SlurmNode]:
    """The output of `scontrol show config`, followed by that of `scontrol show nodes`."""
    config, *blocks = re.split(r"^(?=NodeName=)", text, flags=re.MULTILINE)
    settings = {key: value for key, value in _SETTING.findall(config) if value not in _UNSET}
    spared_nodes = set(_always_spared(settings.get("SuspendExcNodes", "")))
    spared_partitions = set(settings.get("SuspendExcParts", "").split(",")) - {""}
    nodes = []
    for block in blocks:
        found = _FIELD.findall(_FREE_TEXT.sub("", block))
        fields = {key: value for key, value in reversed(found) if value not in _UNSET}
        name, reason = fields.get("NodeName", ""), _REASON.search(block)
        states = _states(fields.get("State", "UNKNOWN"))
        partitions = fields.get("Partitions", "").split(",")
        is_spared = name in spared_nodes or not spared_partitions.isdisjoint(partitions)
        may_be_suspended = "SuspendProgram" in settings and not is_spared
        nodes.append(
            SlurmNode(
                plain(name),
                states,
                reason=plain(reason[1]) if reason else "",
                hostname=fields.get("NodeHostName", name),
                address=fields.get("NodeAddr", name),
                instance_id=fields.get("InstanceId", ""),
                slurmd_started=_seconds(fields.get("SlurmdStartTime", "")),
                power_saving=may_be_suspended or not _POWER_FLAGS.isdisjoint(states),
            )
        )
    return nodes


def _states(text: str) -> tuple[str, ...]:
    """Some versions mark a node that does not respond with a `*`, and others with a flag."""
    states = re.findall(r"[A-Z_]+", text) + (["NOT_RESPONDING"] if "*" in text else [])
    return tuple(dict.fromkeys(states))


def _always_spared(text: str) -> Iterator[str]:
    """With a count, as in gpu[1-8]:2, any of the nodes before it may still be suspended."""
    yield from host_names(re.sub(r".*:\d+,?", "", text))


def host_names(host_list: str) -> Sequence[str]:
    """The names in a list such as gpu[01-04],login. Empty for "None assigned" and the like."""
    with suppress(ValueError):
        return [] if " " in host_list else expand_hosts(host_list)
    return []


def parse_jobs(text: str) -> list[SlurmJob]:
    """Lines of id|state|start|end|nodes. Other lines are the command's warnings."""
    rows = (line.split("|") for line in text.splitlines() if line.count("|") == 4)
    return [
        SlurmJob(plain(job), plain(state), _seconds(began), _seconds(ended), plain(nodes, 10_000))
        for job, state, began, ended, nodes in rows
    ]


def _seconds(text: str) -> float | None:
    return float(text) if text.isdecimal() else None
