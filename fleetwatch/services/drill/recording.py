"""`drill --record`: the cloud's answers and the probe's output, fit to attach to a bug report."""

import json
import re
import socket
import time
from collections.abc import Iterator
from typing import Any

from fleetwatch import __version__, clouds
from fleetwatch.config.settings import Fleet, SshSettings
from fleetwatch.config.values import Endpoint
from fleetwatch.services.arguments import user_name
from fleetwatch.services.drill.result import DrillResult
from fleetwatch.ssh.client import SshClient, SshOutput
from fleetwatch.store.store import Store
from fleetwatch.util.anonymizer import Anonymizer

_FIRST_PART = re.compile(r"[0-9a-f]{16}(?= begin )")  # the probe's nonce
_MOST_ANSWERS = 500
_MOST_OF_ONE_CALL = 25
# Settings whose values are fleetwatch's own words. Any other may name something.
_PUBLIC_SETTINGS = {"cloud", "mode", "restart", "address", "ecc", "notices", "on_idle", "rules"}
# What a hook or a user's command prints may be anything, so only these parts of an event are kept.
_EVENT_FIELDS = ("ts", "event", "action", "remedy", "hook", "verdict", "code")


class Recording:
    """Keeps everything in memory, so that nothing reaches a file before it has been anonymized."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._answers: list[dict[str, Any]] = []
        self._bodies: dict[str, list[Any]] = {}  # by call
        self._probes: list[str] = []

    def note_answer(self, call: str, status: int, body: Any) -> None:
        """A repeat of an earlier answer is left out."""
        earlier = self._bodies.setdefault(call, [])
        is_full = len(earlier) >= _MOST_OF_ONE_CALL or len(self._answers) >= _MOST_ANSWERS
        if is_full or body in earlier:
            return
        earlier.append(body)
        after = round(time.monotonic() - self._began, 1)
        self._answers.append({"seconds": after, "call": call, "status": status, "body": body})

    def note_probe(self, output: str) -> None:
        self._probes.append(output)

    def as_text(self, result: DrillResult) -> str:
        fleet, machine = result.plan.fleet, result.plan.machine
        names = [
            *(machine.name, machine.id, machine.private_address, machine.public_address),
            *(fleet.name, user_name(), socket.gethostname(), *_settings_of(fleet)),
        ]
        anonymizer = Anonymizer(clouds.provider_of(fleet).public_keys, filter(None, names))
        for answer in self._answers:
            anonymizer.learn(answer["body"])
        checks = result.as_json()["checks"]
        for check in checks:
            is_private = check["status"] == "fail" and self._may_quote_user(check["check"], result)
            check["message"] = None if is_private else anonymizer.text(check["message"])
            check["hint"] = check["hint"] and anonymizer.text(check["hint"])
        document = {
            "fleetwatch": __version__,
            "cloud": fleet.cloud,
            "remedy": result.plan.remedy,
            "evict": result.plan.evicts,
            "exit_code": result.exit_code,
            "checks": checks,
            "events": [
                {field: entry[field] for field in _EVENT_FIELDS if field in entry}
                for entry in result.events
            ],
            "answers": [
                answer
                | {"call": anonymizer.shapes(answer["call"])}
                | {"body": anonymizer.data(answer["body"])}
                for answer in self._answers
            ],
            "probes": [anonymizer.text(output).splitlines() for output in self._probes],
        }
        return json.dumps(document, indent=1) + "\n"

    def _may_quote_user(self, check: str, result: DrillResult) -> bool:
        """Whether its failure may quote a hook, a job's log, a hold's reason or a ProxyCommand."""
        if check == "probe":
            return not self._probes
        if not result.plan.fleet.has_cloud or check in ("order", "probe again"):
            return True
        message = next(found.message for found in result.checks if found.name == check)
        return any(
            entry.get("reason") == message and entry["event"] != "action.failed"
            for entry in result.events
        )


def _settings_of(fleet: Fleet) -> Iterator[str]:
    """Every text in the fleet's settings that may name something."""

    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            value = [item for key, item in value.items() if key not in _PUBLIC_SETTINGS]
        if isinstance(value, list | tuple):
            for item in value:
                yield from texts(item)
        elif not isinstance(value, int | float | None):
            yield str(value)

    return texts(fleet.model_dump(exclude_defaults=True, warnings=False))


class RecordingSshClient(SshClient):
    """Passes what each script printed to the recording, if there is one."""

    def __init__(self, store: Store, recording: Recording | None) -> None:
        super().__init__(store)
        self._recording = recording

    async def run(
        self, machine_id: str, endpoint: Endpoint, settings: SshSettings, script: str
    ) -> SshOutput:
        output = await super().run(machine_id, endpoint, settings, script)
        # What comes before the probe's first part is the login's banner.
        if self._recording and (first := _FIRST_PART.search(output.text)):
            self._recording.note_probe(output.text[first.end() :])
        return output
