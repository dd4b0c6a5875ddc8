"""Start the `fleetwatch` command by forking a process that has already done its imports.

Imports are most of a short command's time, and the tests run hundreds. The command still gets its
own process, environment, pipes and signals. A new interpreter is started instead when a test has
set a variable that only start-up reads, and for every command with NO_FORK_SERVER=1.
"""

import asyncio
import gc
import multiprocessing
import os
import sys
import tempfile

_READ_AT_START_UP = ("PYTHON", "LD_", "SSL_CERT_", "TZ", "LANG", "LC_")
_PRELOADED = [
    "fleetwatch.cli.commands",
    "fleetwatch.cli.diagnostics",
    "fleetwatch.clouds.azure.cloud",
    "fleetwatch.clouds.ec2.cloud",
    "fleetwatch.reports.status_board",
    "fleetwatch.services.run",
    "fleetwatch.services.sweep",
    "fleetwatch.store.postgres.database",
    __name__,
]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(_PRELOADED)


def _start_up_variables():
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START_UP)}


_USUAL = _start_up_variables() | {"SSL_CERT_FILE": os.devnull}  # as conftest.py sets it


async def start(arguments, cwd):
    """Like `asyncio.create_subprocess_exec`, with a pipe for each standard stream."""
    if os.environ.get("NO_FORK_SERVER") or _start_up_variables() != _USUAL:
        pipe = asyncio.subprocess.PIPE
        command = (sys.executable, "-m", "fleetwatch", *arguments)
        return await asyncio.create_subprocess_exec(
            *command, cwd=cwd, stdin=pipe, stdout=pipe, stderr=pipe
        )
    # For the server's socket. The run removes this folder, and multiprocessing would fail to.
    multiprocessing.current_process()._config["tempdir"] = tempfile.gettempdir()
    (its_in, our_in), (our_out, its_out), (our_err, its_err) = (
        _context.Pipe(duplex=False) for _ in range(3)
    )
    with its_in, its_out, its_err:
        streams = (its_in, its_out, its_err)
        child = _context.Process(target=_run, args=(arguments, cwd, dict(os.environ), streams))
        child.start()
    stdin, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, our_in)
    return _Forked(child, stdin, await _reader(our_out), await _reader(our_err))


def _run(arguments, cwd, environment, streams):
    from fleetwatch.cli import main

    gc.freeze()  # or a collection would copy every page that is shared with the server
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
        stream.close()
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.argv = ["fleetwatch", *arguments]
    main()


async def _reader(pipe):
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, pipe)
    return reader


class _Forked:
    """As much of `asyncio.subprocess.Process` as the tests use."""

    def __init__(self, child, stdin, stdout, stderr):
        self._child, self.pid = child, child.pid
        self.stdin, self.stdout, self.stderr = stdin, stdout, stderr

    @property
    def returncode(self):
        return self._child.exitcode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    async def wait(self):
        while self.returncode is None:
            await asyncio.sleep(0.005)
        return self.returncode
