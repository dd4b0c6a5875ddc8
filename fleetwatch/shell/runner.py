"""Run the user's `move`, `reboot` and `replace` commands so that they outlive this process.

A command that is killed halfway can leave a machine off, and only the user knows how to start it.
"""

import asyncio
import errno
import fcntl
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import fleetwatch
from fleetwatch import shell
from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.hooks import HookResult
from fleetwatch.model.machine import Action
from fleetwatch.shell.supervisor import CommandRun
from fleetwatch.store.clock import since_boot
from fleetwatch.util.text import duration
from fleetwatch.util.users import give_to_folder_owner

SUPERVISOR_GRACE = 30  # seconds past a command's timeout for its supervisor to save the result
_VANISHED = HookResult(None, "was killed before it reported an exit status")
_MAIN = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from fleetwatch.shell.supervisor import supervise; supervise(*sys.argv[2:])"
)
COMMAND_ACTIONS = {"reboot": Action.REBOOT, "move": Action.REDEPLOY}  # by the config's key


class CommandRunner:
    """Starts each command under a `supervisor`, and reads the result that the supervisor saves."""

    def __init__(self, folder: Path | None = None) -> None:
        """Without a writable `folder`, other processes cannot see this runner's commands."""
        self._folder = folder
        self._awaited: set[str] = set()

    async def run(
        self,
        key: str,
        command: str,
        fleet: Fleet,
        variables: Mapping[str, str],
        *,
        machine: str,
        machine_id: str,
        wait_timeout: float | None = None,
    ) -> CommandRun:
        """Returns when the command ends, or after `wait_timeout`. Cancelling leaves it running.

        Raises OSError if the command cannot start, as when the machine's last command is still
        running.
        """
        timeout, began = fleet.command_timeout, since_boot()
        run = CommandRun(secrets.token_hex(8), key, fleet.name, machine, machine_id, timeout, began)
        self._awaited.add(run.id)
        try:
            await asyncio.to_thread(self._start, run, command, variables)
            wait_timeout = timeout + 2 * SUPERVISOR_GRACE if wait_timeout is None else wait_timeout
            while run.result is None and (waited := since_boot() - began) < wait_timeout:
                await asyncio.sleep(min(0.02 + waited / 10, 0.5))
                run = await self.collect(run.id) or run
            return run
        finally:
            self._awaited.discard(run.id)

    async def collect(self, run_id: str) -> CommandRun | None:
        """Read a run, or None if it is unknown here. The caller must report any result.

        A run that has a result is marked as reported.
        """

        def work() -> CommandRun | None:
            run = self._read(run_id)
            if run and run.result and not run.is_reported:
                with suppress(OSError):
                    replace(run, is_reported=True).write(self._path(run_id))
            return run

        return await asyncio.to_thread(work) if self._folder else None

    async def unawaited(self) -> list[CommandRun]:
        """The runs that no call of `run` in this process is waiting for, oldest first."""
        awaited = set(self._awaited)
        runs = await asyncio.to_thread(self._read_all)
        return [run for run in runs if run.id not in awaited and run.id not in self._awaited]

    async def forget(self, run: CommandRun) -> None:
        await asyncio.to_thread(self._remove, run.id)

    def _start(self, run: CommandRun, command: str, variables: Mapping[str, str]) -> None:
        for other in self._read_all():
            if other.machine_id == run.machine_id and other.result is None:
                raise OSError(errno.EBUSY, f"its {other.key} command is still running")
        lock = self._open_lock(run.id)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            give_to_folder_owner(self._path(run.id, "lock"))
            run.write(self._path(run.id))
            library = Path(fleetwatch.__file__).parents[1]
            arguments = map(str, (library, self._path(run.id), lock, command))
            supervisor = subprocess.Popen(
                [sys.executable, "-I", "-c", _MAIN, *arguments],
                env=shell.environment(variables),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock],
                start_new_session=True,
            )
        except OSError:
            self._remove(run.id)
            raise
        finally:
            os.close(lock)
        threading.Thread(target=supervisor.wait, name="reaper", daemon=True).start()

    def _open_lock(self, run_id: str) -> int:
        flags = os.O_RDONLY | os.O_CREAT
        if self._folder:
            with suppress(OSError):
                self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._folder.mkdir(mode=0o700, exist_ok=True)
                give_to_folder_owner(self._folder)
                return os.open(self._path(run_id, "lock"), flags, 0o600)
        self._folder = Path(tempfile.mkdtemp(prefix="fleetwatch-"))
        return os.open(self._path(run_id, "lock"), flags, 0o600)

    def _read_all(self) -> list[CommandRun]:
        paths = self._folder.glob("*.json") if self._folder else ()
        runs = filter(None, (self._read(path.stem) for path in paths))
        return sorted(runs, key=lambda run: run.began)

    def _read(self, run_id: str) -> CommandRun | None:
        # Check the lock first, since the result is saved before the lock is freed.
        is_alive = self._is_alive(run_id)
        try:
            run = CommandRun.read(self._path(run_id))
        except (OSError, ValueError):
            return None
        if run.result:
            return run
        if not is_alive:
            return replace(run, result=_VANISHED)
        # Only a command that has lost its supervisor runs for this long.
        if run.group and since_boot() > run.began + run.limit + SUPERVISOR_GRACE:
            with suppress(OSError):
                os.killpg(run.group, signal.SIGKILL)
            return replace(run, result=HookResult(None, f"was ended after {duration(run.limit)}"))
        return run

    def _is_alive(self, run_id: str) -> bool:
        with suppress(OSError), open(self._path(run_id, "lock"), "rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _remove(self, run_id: str) -> None:
        for suffix in ("json", "lock"):
            with suppress(OSError):
                self._path(run_id, suffix).unlink()

    def _path(self, run_id: str, suffix: str = "json") -> Path:
        assert self._folder
        return self._folder / f"{run_id}.{suffix}"


def command_failure(run: CommandRun) -> CloudFailure:
    """Describe a failed `move` or `reboot` command as a failed cloud call.

    The command may have done half its work, so the host is probed before the command is run again.
    """
    assert run.result
    return CloudFailure(ErrorKind.UNCERTAIN, f"Exit{run.result.status}", run.describe())
