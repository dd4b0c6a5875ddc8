"""What every API request passes through: the record of calls, throttling, injected faults."""

import asyncio
import math
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from aiohttp import web

from fleetwatch.lab.errors import ApiError
from fleetwatch.lab.vm import CloudName


@dataclass(slots=True)
class Call:
    cloud: CloudName
    name: str
    permission: str
    machine: str | None = None
    mutating: bool = False
    page: int = 1
    throttled: bool = False  # by a token bucket, and not by a fault
    at: float = field(default_factory=time.time)


@dataclass(slots=True, kw_only=True)
class Fault:
    """See `Lab.fail`."""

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

    def strikes(self, call: Call) -> bool:
        return (
            self.times != 0
            and self.call_name == call.name
            and self.machine in (None, call.machine)
            and self.page in (None, call.page)
        )


@dataclass(frozen=True, slots=True)
class Bucket:
    key: Hashable
    size: int
    refill_per_second: float


class Gateway:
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
        wait = max(at - now - each.size / each.refill_per_second for each, at in full_at.items())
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

        fault = next((each for each in self.faults if each.strikes(call)), None)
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
