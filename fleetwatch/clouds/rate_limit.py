"""Keeps our calls to half of a cloud's rate limits, leaving the rest to the owner's own tools."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fleetwatch.clouds.protocol import CloudError, cloud_error
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.util.text import duration

SHORT_WAIT_SECONDS = 3  # we wait out a throttle this short, and do not report it
_OUR_SHARE = 0.5
_LONGEST_WAIT_SECONDS = 25  # after a longer wait, the decision to call may be out of date
_REQUEUE_SECONDS = 5  # the minimum retry_after for a call that we hold back
_FORGET_EVERY_SECONDS = 60


@dataclass(frozen=True, slots=True)
class TokenBucket:
    """One of the cloud's token buckets, at its documented size and refill."""

    name: Hashable
    size: int
    per_second: float


@dataclass(frozen=True, slots=True)
class CallCost:
    """The rate limits that one kind of call counts against."""

    # Narrowest first, so that a call does not hold a shared token while it waits for another.
    buckets: tuple[TokenBucket, ...]
    lane: str  # lanes take turns, so that a busy lane cannot starve another
    api: Hashable  # if the cloud throttles one call, all calls with the same `api` pause


class RateLimiter:
    """Spaces out the calls to one account, and pauses an API that the cloud has throttled."""

    def __init__(self, cloud: str) -> None:
        self._cloud = cloud
        self._shares: dict[TokenBucket, _Share] = {}
        self._closed_until: dict[Hashable, float] = {}
        self._forgot_at = time.monotonic()

    @asynccontextmanager
    async def permit(self, cost: CallCost) -> AsyncIterator[None]:
        """Wait until one request may be sent. If the wait is too long, raise THROTTLED instead."""
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        self._forget_idle()
        await self._until_open(cost.api)
        for bucket in cost.buckets:
            if bucket not in self._shares:
                self._shares[bucket] = _Share(bucket)
            if wait := await self._shares[bucket].draw(cost.lane, deadline):
                cause = f"fleetwatch is holding calls back to stay within {self._cloud}'s limits"
                raise cloud_error(
                    ErrorKind.THROTTLED, "Paced", cause, "", max(wait, _REQUEUE_SECONDS)
                )
        await self._until_open(cost.api)  # a call ahead of us may have been throttled
        try:
            yield
        except CloudError as error:
            failure = error.failure
            # On any other error, Retry-After is about one machine and not the whole API.
            if failure.retry_after and failure.kind in (ErrorKind.THROTTLED, ErrorKind.UNCERTAIN):
                until = time.monotonic() + failure.retry_after
                self._closed_until[cost.api] = max(until, self._closed_until.get(cost.api, 0))
            raise

    async def _until_open(self, api: Hashable) -> None:
        while (wait := self._closed_until.get(api, 0) - time.monotonic()) > 0:
            if wait > SHORT_WAIT_SECONDS:
                cause = f"{self._cloud} is throttling these calls for another {duration(wait)}"
                raise cloud_error(ErrorKind.THROTTLED, "Throttled", cause, retry_after=wait)
            await asyncio.sleep(wait)

    def _forget_idle(self) -> None:
        """Drop idle buckets, which would pile up: each machine and operation has its own."""
        now = time.monotonic()
        if now - self._forgot_at > _FORGET_EVERY_SECONDS:
            self._forgot_at = now
            self._shares = {
                key: share for key, share in self._shares.items() if share.full_at > now
            }
            self._closed_until = {api: at for api, at in self._closed_until.items() if at > now}


class _Share:
    """Our part of one bucket."""

    def __init__(self, bucket: TokenBucket) -> None:
        self.full_at = 0.0  # when the share will have refilled
        self._gap = 1 / (bucket.per_second * _OUR_SHARE)  # seconds for each token
        self._burst_seconds = (bucket.size * _OUR_SHARE - 1) * self._gap
        # Locks are first come, first served, and only one call per lane waits for `_front`, so
        # lanes take turns.
        self._lanes: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._front = asyncio.Lock()

    async def draw(self, lane: str, deadline: float) -> float:
        """Take a token and return 0. If none is due by the deadline, return the seconds to wait."""
        async with self._lanes[lane], self._front:
            due = self.full_at - self._burst_seconds
            if (wait := due - time.monotonic()) > 0:
                if due > deadline:
                    return wait
                await asyncio.sleep(wait)
            self.full_at = max(self.full_at, time.monotonic()) + self._gap
            return 0
