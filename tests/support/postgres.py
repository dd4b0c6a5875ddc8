"""A real PostgreSQL on loopback, and a wire to it that can be cut."""

import asyncio
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from fleetwatch.lab.gateway import self_signed

PASSWORD = "hunter2-p@ss/word"
WRITTEN = "hunter2-p%40ss%2Fword"  # as a URL has it


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


class Server:
    """One PostgreSQL server in a folder of its own."""

    def __init__(self, folder, programs, settings):
        self.folder, self.data, self.port = folder, folder / "data", free_port()
        self._programs, self._settings = programs, settings
        self._numbers, self._process = itertools.count(), None
        self._as = {"cwd": folder}
        if os.geteuid() == 0:  # which PostgreSQL refuses to run as
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            self._as |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def run(self, program, *arguments):
        command = [self._programs / program, *arguments]
        subprocess.run(command, check=True, capture_output=True, **self._as)

    def install(self):
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        options = ["-U", "watch", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8"]
        self.run("initdb", "-D", self.data, "--no-sync", "--no-locale", *options)

    def serve_tls(self):
        """Returns the certificate."""
        files = self.data / "server.crt", self.data / "server.key"
        self_signed(*files)
        files[1].chmod(0o600)
        os.chown(files[1], self.data.stat().st_uid, -1)
        with (self.data / "postgresql.conf").open("a") as settings:
            settings.write("ssl = on\n")
        self.stop()
        self.start()
        return files[0]

    def start(self):
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "shared_buffers": "16MB",
            "dynamic_shared_memory_type": "mmap",  # or a killed server leaves files in /dev/shm
            **self._settings,
        }
        command = [self._programs / "postgres", "-D", self.data]
        command += [f"--{name}={value}" for name, value in settings.items()]
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as)
        while True:
            assert self._process.poll() is None, (self.folder / "log").read_text()
            with suppress(psycopg.OperationalError):
                return query(self.url("postgres"), "SELECT 1")
            time.sleep(0.05)

    def stop(self, *, crash=False):
        if self._process:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait()
        self._process = None

    @property
    def is_running(self):
        return self._process is not None

    def url(self, database):
        return f"postgresql://watch:{WRITTEN}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"fleets{next(self._numbers)}"
        query(self.url("postgres"), f"CREATE DATABASE {name}")
        return self.url(name)


def query(url, statement, values=None):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, values)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def served(copy_of=None, **settings):
    """A server of its own; with `copy_of`, a standby of that one."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not found:
        pytest.skip("needs PostgreSQL's server, from Debian's package postgresql")
    # Not under pytest's folder, which another user may not enter.
    folder = Path(tempfile.mkdtemp(prefix="fleetwatch-pg-"))
    server = Server(folder, found[-1].parent, settings)
    try:
        if copy_of:
            source = copy_of.url("postgres")
            server.run("pg_basebackup", "-d", source, "-D", server.data, "-RN", "-c", "fast")
        else:
            server.install()
        server.start()
        yield server
    finally:
        server.stop(crash=True)
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def _session_postgres():
    with served(fsync="off") as server:
        yield server


@pytest.fixture
def postgres(_session_postgres):
    """The worker's one server. A test may stop it."""
    if not _session_postgres.is_running:
        _session_postgres.start()
    return _session_postgres


@pytest.fixture
def postgres_url(postgres):
    """An empty database."""
    url = postgres.new_database()
    yield url
    if postgres.is_running:  # once its files have reached the disk, they are slow to delete
        query(postgres.url("postgres"), f"DROP DATABASE {url.rpartition('/')[2]} (FORCE)")


class Wire:
    """A relay to the server, with the faults of a network."""

    def __init__(self, server_port):
        self.port = None
        self.is_black_hole = False  # connections stay open, and nothing gets through
        self.cut_after = None  # the next message with these bytes arrives, but not its answer
        self._server_port, self._writers = server_port, []

    def carrying(self, url):
        return url.replace(f":{self._server_port}/", f":{self.port}/")

    async def relay(self, from_client, to_client):
        self._writers.append(to_client)
        with suppress(OSError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server_port)
            self._writers.append(to_server)
            is_cut = asyncio.Event()
            await asyncio.gather(
                self._pump(from_client, to_server, is_cut, upstream=True),
                self._pump(from_server, to_client, is_cut, upstream=False),
            )
        to_client.close()

    async def _pump(self, reader, writer, is_cut, upstream):
        while (data := await reader.read(1 << 16)) and (upstream or not is_cut.is_set()):
            if upstream and self.cut_after and self.cut_after in data:
                self.cut_after = None
                is_cut.set()
            if not self.is_black_hole:
                writer.write(data)
        if not self.is_black_hole:
            writer.close()

    def close(self):
        for writer in self._writers:
            writer.close()


@pytest.fixture
async def wire(postgres):
    wire = Wire(postgres.port)
    server = await asyncio.start_server(wire.relay, "127.0.0.1", 0)
    wire.port = server.sockets[0].getsockname()[1]
    yield wire
    server.close()
    wire.close()
