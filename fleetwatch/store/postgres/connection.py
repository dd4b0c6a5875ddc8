"""Portable SQL on PostgreSQL, in few round trips and with no lock that a frozen client can keep."""

import math
import os
import re
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

import psycopg
from psycopg.adapt import Loader
from psycopg.conninfo import conninfo_to_dict

from fleetwatch.config.store import passwords_in, without_password
from fleetwatch.store.database import CommitInDoubt, StoreError, StoreUnreachable
from fleetwatch.util.text import plain

_T = TypeVar("_T")
_PsycopgConnection = psycopg.Connection[tuple[Any, ...]]

NOW = "extract(epoch FROM clock_timestamp())::float8"

# The URL and libpq's variables override these.
_DEFAULTS = {
    "application_name": ("PGAPPNAME", "fleetwatch"),
    "connect_timeout": ("PGCONNECT_TIMEOUT", "3"),  # for each host
    # Of several hosts, use the primary.
    "target_session_attrs": ("PGTARGETSESSIONATTRS", "read-write"),
    "keepalives_idle": ("", "10"),
    "keepalives_interval": ("", "2"),
    "tcp_user_timeout": ("", "15000"),
}
# For this many seconds a connection failure is raised again, so that queued work fails at once.
_RECONNECT_AFTER = 0.5
_TIMEOUT_CHECKED_EVERY = 0.2

# libpq has no error code for a failed login, so only the message separates these from an outage.
_HINTS = {
    r"authentication failed|no password supplied|role .* does not exist": (
        "Check the user in `store`, and its password: in the URL, PGPASSWORD or ~/.pgpass."
    ),
    r"database .* does not exist": "Create it, or correct `store`.",
    r"pg_hba\.conf": "Let this user in from this machine, in the server's pg_hba.conf.",
    r"certificate|does not support SSL": "Check sslmode and sslrootcert in `store`.",
    r"permission denied|no schema has been selected": "Make this user the database's owner.",
    r"already exists": "Give fleetwatch a database or a schema of its own.",
    r"invalid .*(option|value|parameter)|could not match|bad value": "Correct `store`.",
    r"No space left": "Check that the server's disk has room.",
}

_HAS_ROWS = re.compile(r"^\s*(SELECT|WITH)\b|\bRETURNING\b", re.IGNORECASE)
_ATTEMPTS = 3
_LARGEST_MESSAGE = 1 << 20
_READER_IDLE_SECONDS = 60  # a reader holds no lock that a write waits for


class Transactor:
    """Runs transactions on one connection. Each sets its own timeouts, to work behind a pooler."""

    def __init__(self, url: str, lease: float, timeout: float) -> None:
        self.connection, self._url = Connection(url, timeout), url
        # The server drops a frozen writer well before its lease ends or blocked writers time out.
        limits = {"lock_timeout": lease, "statement_timeout": timeout * 0.9}
        idle = "idle_in_transaction_session_timeout"
        self._begin = {
            True: _begin_statement("READ COMMITTED", {**limits, idle: lease / 3}),
            False: _begin_statement(
                "REPEATABLE READ READ ONLY", {**limits, idle: _READER_IDLE_SECONDS}
            ),
        }

    def run(self, work: Callable[["BufferedTransaction"], _T], *, write: bool = True) -> _T:
        attempts_left = _ATTEMPTS
        while True:
            attempts_left -= 1
            transaction = BufferedTransaction(self.connection, self._begin[write])
            try:
                self.connection.open()
                result = work(transaction)
                transaction.commit()
                return result
            except psycopg.Error as error:
                was_cut = transaction.has_begun and not self.connection.is_up
                self.connection.close()
                if was_cut and write and transaction.is_committing:
                    raise CommitInDoubt(str(_as_store_error(error, self._url))) from None
                is_transient = was_cut or isinstance(error, psycopg.errors.DeadlockDetected)
                if not (is_transient and attempts_left):
                    raise _as_store_error(error, self._url) from None
            except BaseException:
                self._roll_back(transaction)
                raise

    def _roll_back(self, transaction: "BufferedTransaction") -> None:
        with suppress(psycopg.Error):
            if transaction.has_begun:
                self.connection.send(["ROLLBACK"])
            return
        self.connection.close()


class BufferedTransaction:
    """A transaction that buffers its writes, and sends them with its next query or its commit."""

    def __init__(self, connection: "Connection", begin: str) -> None:
        self.has_begun = self.is_committing = False
        self._connection, self._waiting, self._size = connection, [begin], 0

    def execute(self, statement: str, values: Sequence[Any] = (), /) -> "FetchedRows":
        text, has_rows = _translated(statement)
        self._add(text, values)
        return FetchedRows(self._send() if has_rows or self._size > _LARGEST_MESSAGE else [])

    def executemany(self, statement: str, values: Iterable[Sequence[Any]], /) -> None:
        for row in values:
            self.execute(statement, row)

    def execute_and_commit(self, query: str, values: Sequence[Any] = ()) -> "FetchedRows":
        """Send a last query together with the commit, so that no lock is held for a round trip."""
        self._add(_translated(query)[0], values)
        return FetchedRows(self.commit())

    def commit(self) -> list[Any]:
        if self.is_committing:
            return []
        self.is_committing = True
        self._waiting.append("COMMIT")
        return self._send()

    def _add(self, text: str, values: Sequence[Any]) -> None:
        self._waiting.append(self._connection.bind(text, tuple(map(_storable, values))))
        self._size += len(self._waiting[-1])

    def _send(self) -> list[Any]:
        statements, self._waiting, self._size, self.has_begun = self._waiting, [], 0, True
        return self._connection.send(statements)


class FetchedRows:
    """The rows of a query, with the methods of a `sqlite3` cursor."""

    def __init__(self, rows: list[Any]) -> None:
        self._rows = iter(rows)

    def __iter__(self) -> Iterator[Any]:
        return self._rows

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchall(self) -> list[Any]:
        return list(self._rows)


class Connection:
    """A connection that is made when it is needed, and cannot hang for longer than its timeout.

    One thread may use it, and any may interrupt it.
    """

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self.timeout = url, timeout
        self._connection: _PsycopgConnection | None = None
        self._socket: socket.socket | None = None  # our own duplicate of the connection's socket
        self._failure: tuple[float, psycopg.Error] | None = None
        self._give_up_at = math.inf
        self._lock = threading.Lock()

    def open(self) -> None:
        """Connect, unless there is already a connection that appears to be alive."""
        if self._socket and _is_readable(self._socket):
            self.close()  # between transactions, a server writes only when it is hanging up
        if self._connection:
            return
        if self._failure and time.monotonic() < self._failure[0] + _RECONNECT_AFTER:
            raise self._failure[1].with_traceback(None)
        try:
            connection = _connect(self._url)
        except psycopg.Error as error:
            self._failure = (time.monotonic(), error)
            raise
        self._connection = connection
        self._socket = socket.socket(fileno=os.dup(connection.fileno()))
        threading.Thread(target=self._enforce_timeout, args=[connection], daemon=True).start()

    def bind(self, statement: str, values: tuple[Any, ...]) -> str:
        assert self._connection
        return psycopg.ClientCursor(self._connection).mogrify(statement, values)

    def send(self, statements: list[str]) -> list[Any]:
        """One message and one round trip. Returns the rows of the last statement that has any.

        Not a pipeline: between a pipeline's messages no server timeout runs, so a client that
        froze there would keep its locks for ever.
        """
        assert self._connection
        self._give_up_at = time.monotonic() + self.timeout
        try:
            cursor = psycopg.ClientCursor(self._connection).execute(";\n".join(statements).encode())
        except psycopg.Error:
            if time.monotonic() >= self._give_up_at:
                self._failure = (time.monotonic(), psycopg.OperationalError("it does not answer"))
                raise self._failure[1] from None
            raise
        finally:
            self._give_up_at = math.inf
        rows: list[Any] = []
        while True:
            if cursor.description is not None:
                rows = cursor.fetchall()
            if not cursor.nextset():
                return rows

    @property
    def is_up(self) -> bool:
        return self._connection is not None and not self._connection.closed

    def interrupt(self) -> None:
        """Give up at once on any answer that is awaited."""
        if self._give_up_at < math.inf:
            self._give_up_at = 0

    def close(self) -> None:
        with self._lock:
            if self._connection and self._socket:
                self._connection.close()
                self._socket.close()
            self._connection = self._socket = None

    def _enforce_timeout(self, connection: _PsycopgConnection) -> None:
        """Shut down the socket when a query is overdue.

        TCP's own timeouts miss a frozen server, and a proxy that has lost its connection to the
        server.
        """
        while self._connection is connection:
            with self._lock, suppress(OSError):
                if self._socket and time.monotonic() >= self._give_up_at:
                    self._socket.shutdown(socket.SHUT_RDWR)
            time.sleep(_TIMEOUT_CHECKED_EVERY)


class _NumberLoader(Loader):
    """Loads `numeric` values, such as sums and averages, as int or float, like SQLite."""

    def load(self, data: Any) -> float:
        text = bytes(data)
        return int(text) if text.lstrip(b"-").isdigit() else float(text)


def _connect(url: str) -> _PsycopgConnection:
    defaults = {key: value for key, (name, value) in _DEFAULTS.items() if not os.getenv(name)}
    options: dict[str, Any] = defaults | conninfo_to_dict(url) | {"client_encoding": "UTF8"}
    connection = psycopg.connect(autocommit=True, prepare_threshold=None, **options)
    connection.adapters.register_loader("numeric", _NumberLoader)
    return connection


def _is_readable(sock: socket.socket) -> bool:
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return bool(poll.poll(0))


def _as_store_error(error: psycopg.Error, url: str) -> StoreError:
    """A sentence with a hint, and without the password."""
    message = error.diag.message_primary or str(error)
    for password in sorted(passwords_in(url) + _password_in_environment(), key=len, reverse=True):
        message = message.replace(password, "***")
    hint = next((hint for words, hint in _HINTS.items() if re.search(words, message)), None)
    cause = plain(_reasons_in(message), 300)
    transient = (
        psycopg.OperationalError,
        psycopg.errors.ReadOnlySqlTransaction,  # a primary that has become a standby
        psycopg.errors.IdleInTransactionSessionTimeout,
    )
    if hint is None and isinstance(error, transient):
        return StoreUnreachable(
            f"cannot reach the database at {without_password(url)}: {cause}. "
            "Check that it is up, and that `store` names it."
        )
    hint = hint or "Nothing was changed. See the server's log."
    return StoreError(f"cannot use the database at {without_password(url)}: {cause}. {hint}")


def _password_in_environment() -> list[str]:
    return [password] if (password := os.environ.get("PGPASSWORD")) else []


def _reasons_in(message: str) -> str:
    """The distinct reasons why each host failed, without libpq's preambles and hints."""
    lines = (line for line in message.splitlines() if not line.startswith(("\t", "Multiple conn")))
    reasons = (re.split(r"failed: (?!.*failed: )(?:FATAL: +)?", line)[-1] for line in lines)
    return "; ".join(dict.fromkeys(reason.strip(" .") for reason in reasons if reason.strip()))


def _begin_statement(isolation: str, limits: dict[str, float]) -> str:
    settings = (f"SET LOCAL {name} = {round(seconds * 1000)}" for name, seconds in limits.items())
    return "; ".join([f"BEGIN ISOLATION LEVEL {isolation}", *settings])


@lru_cache(512)
def _translated(statement: str) -> tuple[str, bool]:
    return statement.replace("%", "%%").replace("?", "%s"), bool(_HAS_ROWS.search(statement))


def _storable(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("\0", "\ufffd")  # PostgreSQL's text cannot hold a NUL
    return int(value) if isinstance(value, bool) else value
