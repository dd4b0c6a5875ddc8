"""Save the state that a killed daemon has left, and lay it down again in another lab, later."""

import json
import os
import re
import socket
import sqlite3
import subprocess
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import psycopg

BOOT_ID = "proc/sys/kernel/random/boot_id"
DOWNTIME = 90  # seconds from the kill to the upgrade, in which the old lease runs out
MEMBERS = ("head", "member")

_SECONDS = re.compile(r"(?<![\w.-])(?:\d{10}(?:\.\d+)?|\d\.\d+e\+09)(?![\w-])")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")


def save(night, folder):
    """`folder` gets the database as SQL, and the lab's part as JSON."""
    if night.store_url:
        dump = ["pg_dump", "--inserts", "--no-owner", night.store_url]
        text = subprocess.check_output(dump, text=True)
        sql = re.sub(r"^(--|\\|SET |SELECT pg_catalog).*\n|^\n", "", text, flags=re.MULTILINE)
    else:
        with closing(sqlite3.connect(night.fleetwatch.state / "state.db")) as db:
            sql = "".join(f"{statement}\n" for statement in db.iterdump())
    sql = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "controller", sql)
    recorder = {
        Path("/", BOOT_ID).read_text().strip(): "an-earlier-boot",
        str(night.fleetwatch.folder): "/srv",
    }
    facts = {
        "killed_at": int(time.time()),
        "random": _random_parts(night.lab),
        "launched_at": {name: vm.launched_at for name, vm in night.lab.vms.items()},
        "created_at": {name: vm.created_at for name, vm in night.lab.vms.items()},
        "launches": {name: _launch(night, name) for name in MEMBERS},
        "unsent": night.webhook.messages[0]["id"],
    }
    _path(folder, night.store_url, "sql").write_text(_replaced(sql, recorder))
    _path(folder, night.store_url, "json").write_text(json.dumps(facts, indent=1) + "\n")


async def restore(night, folder):
    """As if the release had been killed a moment ago, and its stop had landed since."""
    lab = night.lab
    facts = json.loads(_path(folder, night.store_url, "json").read_text())
    shift = int(time.time()) - DOWNTIME - facts["killed_at"]

    await night.add_machines(off=("moving", "parked"))
    lab.break_gpu("held")
    await lab.evict("spare")
    for name, vm in lab.vms.items():
        vm.launched_at = facts["launched_at"][name] + shift
        vm.created_at = facts["created_at"][name] + shift

    today = _random_parts(lab)
    sql = _path(folder, night.store_url, "sql").read_text()
    sql = _replaced(sql, {old: today[key] for key, old in facts["random"].items() if key in today})
    _load(night, _later(sql, facts["killed_at"], shift))
    return facts


def relaunch(night, name, launch):
    """Start the release's own keeper script on a guest, as its launch did."""
    home = night.lab.sysroot(name) / "home"
    folder = home / launch["folder"]
    folder.mkdir(parents=True)
    for file, text in launch["files"].items():
        (folder / file).write_text(text)
    return subprocess.Popen(
        [word.replace("$HOME", str(home)) for word in launch["arguments"]],
        env={"PATH": os.defpath, "HOME": str(home), **launch["environment"]},
        cwd=home,
        start_new_session=True,
    )


def select(night, query):
    if night.store_url:
        with psycopg.connect(night.store_url) as connection:
            return connection.execute(query).fetchall()
    with closing(sqlite3.connect(night.fleetwatch.state / "state.db")) as db:
        return db.execute(query).fetchall()


def _load(night, sql):
    night.fleetwatch.state.mkdir()
    if night.store_url:
        with psycopg.connect(night.store_url) as connection:
            connection.execute(sql)
    else:
        with closing(sqlite3.connect(night.fleetwatch.state / "state.db")) as db:
            db.executescript(sql)
    entries = select(night, "SELECT entry FROM events ORDER BY seq")
    (night.fleetwatch.state / "events.jsonl").write_text(
        "".join(f"{entry}\n" for (entry,) in entries)
    )


def _path(folder, store_url, suffix):
    return folder / f"{'postgres' if store_url else 'sqlite'}.{suffix}"


def _random_parts(lab):
    """What differs from one lab to the next. Ids, addresses and host keys do not."""
    parts = {"azure_url": lab.azure_url}
    for name, vm in lab.vms.items():
        if vm.power == "running":
            parts[f"{name} boot"] = (lab.sysroot(name) / BOOT_ID).read_text().strip()
            parts[f"{name} card"] = vm.host.cards[0].uuid
            parts[f"{name} serial"] = vm.host.cards[0].serial
    return parts


def _launch(night, name):
    home = night.lab.sysroot(name) / "home"
    folder = max(home.glob(".fleetwatch/jobs/llm/*/*"))
    keeper = Path("/proc", (folder / "claim").read_text().strip())
    arguments = (keeper / "cmdline").read_text().replace(str(home), "$HOME").split("\0")[:-1]
    variables = (keeper / "environ").read_text().split("\0")
    written_by_keeper = ("claim", "session", "log")
    return {
        "folder": str(folder.relative_to(home)),
        "files": {
            file.name: file.read_text().replace(str(home), "/home/lab")
            for file in sorted(folder.iterdir())
            if file.name not in written_by_keeper
        },
        "arguments": arguments,
        "environment": dict(pair.split("=") for pair in variables if "FLEETWATCH_RUN=" in pair),
    }


def _replaced(text, replacements):
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def _later(sql, around, shift):
    def seconds(match):
        value = json.loads(match[0])
        return repr(value + shift) if abs(value - around) < 30 * 86400 else match[0]

    def timestamp(match):
        moment = datetime.fromisoformat(f"{match[0]}Z").timestamp() + shift
        return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%S")

    return _TIMESTAMP.sub(timestamp, _SECONDS.sub(seconds, sql))
