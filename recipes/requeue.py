#!/usr/bin/env python3
"""An `on_event` hook that puts a bad or lost worker's jobs back in the queue. See docs/hooks.md.

Usage: requeue.py QUEUE.db
"""

import json
import os
import sqlite3
import sys
from contextlib import closing
from datetime import datetime
from pathlib import Path

# An event can come late, or twice. A job claimed since then belongs to a worker that is back.
REQUEUE = """
UPDATE jobs SET state = 'queued', worker = NULL, claimed_at = NULL
WHERE state = 'running' AND worker = ? AND claimed_at <= ?
"""


def ends_its_jobs(event: dict[str, str], mode: str) -> bool:
    match event:
        case {"event": "machine.evicted" | "machine.stopped" | "machine.gone"}:
            return True
        case {"event": "machine.verdict", "verdict": "move"}:
            # In any other case its jobs may go on, and would run twice.
            return mode == "repair" and event.get("urgency") != "idle"
        case {"event": "hook.succeeded", "hook": "drain"}:
            return mode == "ask"  # its worker has stopped, and approval may take hours
        case {"event": "action.succeeded", "action": "stop" | "reboot" | "redeploy"}:
            return True  # it may have claimed more since its verdict
    return False


def main(queue: str) -> None:
    event = json.load(sys.stdin)
    mode = os.environ.get("FLEETWATCH_MODE", "observe")
    if mode not in ("restart", "ask", "repair") or not ends_its_jobs(event, mode):
        return
    at = datetime.fromisoformat(event["ts"]).timestamp()
    existing = f"{Path(queue).resolve().as_uri()}?mode=rw"
    with closing(sqlite3.connect(existing, timeout=30, uri=True)) as db, db:
        print(f"requeued {db.execute(REQUEUE, (event['machine'], at)).rowcount}")


if __name__ == "__main__":
    main(sys.argv[1])
