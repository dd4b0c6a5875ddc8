"""What the providers' drill watchers share: reads that may fail, and the power states seen."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from fleetwatch.clouds.calls import LISTING_SECONDS, cloud_timeout
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.drill import REPORT_IT, DrillCheck, failed, not_seen, passed
from fleetwatch.util.text import name_list, plain


@dataclass(slots=True)
class RepeatedRead:
    """One read that a drill makes again and again, and how that has gone."""

    cloud: str
    read: Callable[[], Awaitable[None]]
    failure: CloudFailure | None = None  # a passing error is ignored once the read has worked
    took: float | None = None  # the first read that worked

    async def __call__(self) -> None:
        began = time.monotonic()
        try:
            async with cloud_timeout(LISTING_SECONDS, self.cloud):
                await self.read()
        except CloudError as error:
            if self.took is None or not error.failure.kind.is_transient:
                self.failure = error.failure
        else:
            self.failure = None
            self.took = self.took or time.monotonic() - began

    def check_failure(self, name: str, without_it: str) -> DrillCheck | None:
        if self.failure is None:
            return None
        message = f"it cannot be read, so {without_it}: {self.failure.cause}"
        return failed(name, message, self.failure.hint or REPORT_IT)


@dataclass(slots=True)
class PowerStates:
    """The power states that direct reads have shown, in the cloud's own words."""

    words: list[str] = field(default_factory=list)
    unknown: set[str] = field(default_factory=set)
    left_at: float | None = None  # when it was first seen not to be running
    back_at: float | None = None

    def note(self, word: str, *, is_known: bool, is_running: bool) -> None:
        word = plain(word, 40)
        if self.words[-1:] != [word]:
            self.words.append(word)
        if not is_known:
            self.unknown.add(word)
        if not is_running:
            self.left_at, self.back_at = self.left_at or time.monotonic(), None
        elif self.left_at:
            self.back_at = self.back_at or time.monotonic()

    def check(self) -> DrillCheck:
        name, story = "power states", f"it read as {', then '.join(self.words[:12])}"
        took = self.back_at - self.left_at if self.left_at and self.back_at else None
        if self.unknown:
            odd = name_list([f'"{word}"' for word in sorted(self.unknown)])
            return failed(name, f"{story}; fleetwatch cannot act on {odd}", REPORT_IT, took)
        if self.left_at is None:
            return not_seen(name, "no read showed it in any state but running")
        return passed(name, story, took)
