"""What the lab's APIs share: a server, the list of calls, throttling, faults and paging."""

import asyncio
import math
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address
from pathlib import Path
from typing import Self, TypeVar

from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fleetwatch.lab.model import ApiError, CloudName

T = TypeVar("T")

_ADDRESS = "127.0.0.1"


@dataclass(slots=True)
class Call:
    """One request that a client made to a cloud."""

    cloud: CloudName
    name: str
    permission: str
    machine: str | None = None
    mutating: bool = False
    page: int = 1
    throttled: bool = False  # refused by a rate limit; an injected fault does not set this
    at: float = field(default_factory=time.time)


@dataclass(slots=True, kw_only=True)
class Fault:
    """A failure that a test has arranged for some calls. See `Lab.fail`."""

    call_name: str
    error: ApiError
    times: int | None
    machine: str | None
    page: int | None
    body: str | None
    after_effect: bool
    drop: bool
    hang: bool
    cleared: asyncio.Event = field(default_factory=asyncio.Event)

    def applies_to(self, call: Call) -> bool:
        return (
            self.times != 0
            and self.call_name == call.name
            and self.machine in (None, call.machine)
            and self.page in (None, call.page)
        )


@dataclass(frozen=True, slots=True)
class Bucket:
    """A token bucket. Calls whose buckets are equal share its tokens."""

    key: Hashable
    size: int
    refill_per_second: float


class Gateway:
    """Every API request passes through it, to be throttled or failed on purpose."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.faults: list[Fault] = []
        self.throttling = True
        self.page_size = 25
        self._full_at: dict[Bucket, float] = {}

    def clear_faults(self) -> None:
        while self.faults:
            self.faults.pop().cleared.set()

    def throttle(self, call: Call, buckets: Iterable[Bucket]) -> int:
        """Take a token from each bucket and return 0, or else the seconds until there is one."""
        if not self.throttling:
            return 0
        now = time.monotonic()
        full_at = {
            bucket: max(self._full_at.get(bucket, now), now) + 1 / bucket.refill_per_second
            for bucket in buckets
        }
        wait = max(
            at - now - bucket.size / bucket.refill_per_second for bucket, at in full_at.items()
        )
        if wait > 0:
            call.throttled = True
            return math.ceil(wait)
        self._full_at.update(full_at)
        return 0

    async def serve(
        self,
        request: web.Request,
        call: Call,
        carry_out: Callable[[], web.Response],
        render: Callable[[ApiError], web.Response],
    ) -> web.Response:
        def refuse(error: ApiError) -> web.Response:
            response = render(error)
            if error.retry_after is not None:
                response.headers["Retry-After"] = str(error.retry_after)
            return response

        def answer() -> web.Response:
            try:
                return carry_out()
            except ApiError as error:
                return refuse(error)

        fault = next((fault for fault in self.faults if fault.applies_to(call)), None)
        if fault is None:
            return answer()
        if fault.times is not None:
            fault.times -= 1
        if fault.after_effect:
            answer()
        if fault.hang:
            await fault.cleared.wait()
        if (fault.drop or fault.hang) and request.transport:
            request.transport.abort()
        response = refuse(fault.error)
        if fault.body is not None:
            response.text = fault.body
        return response


@dataclass(frozen=True, slots=True)
class Cursor:
    """A place in a listing. The second page is always empty, as both clouds allow.

    The cursor names the last item sent, so a deletion between two pages hides no other item.
    """

    page: int = 1
    after: int | None = None

    @classmethod
    def parse(cls, token: str | None) -> Self | None:
        if not token:
            return cls()
        try:
            page, after = map(int, token.split("_"))
        except ValueError:
            return None
        return cls(page, after)

    def take(
        self, items: Iterable[T], position: Callable[[T], int], size: int
    ) -> tuple[list[T], str | None]:
        """This page's items, and the token for the next page if there is one."""
        if self.page == 2:
            return [], f"3_{self.after}"
        rest = [item for item in items if self.after is None or position(item) > self.after]
        page = sorted(rest, key=position)[:size]
        return page, f"{self.page + 1}_{position(page[-1])}" if len(rest) > size else None


@asynccontextmanager
async def serve(
    handler: Callable[[web.Request], Awaitable[web.Response]], tls: ssl.SSLContext | None = None
) -> AsyncIterator[str]:
    """Send every request on a free port of 127.0.0.1 to the handler, and yield the URL."""

    async def handle(request: web.Request) -> web.Response:
        try:
            return await handler(request)
        except ConnectionError:
            return web.Response(status=400)  # the client died in mid-request

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        await web.TCPSite(runner, _ADDRESS, 0, ssl_context=tls).start()
        yield f"{'https' if tls else 'http'}://{_ADDRESS}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def self_signed(certificate_file: Path, key_file: Path) -> ssl.SSLContext:
    """Write a new certificate for 127.0.0.1 and its key, and return a server's context."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fleetwatch lab")])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(IPv4Address(_ADDRESS))]), critical=False
        )
        .sign(key, hashes.SHA256())
    )
    certificate_file.write_bytes(certificate.public_bytes(Encoding.PEM))
    key_file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_file, key_file)
    return context
