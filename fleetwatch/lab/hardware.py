"""Physical hosts and their cards. A fault stays with the card, not with the machine on it."""

import secrets
import uuid
from dataclasses import dataclass, field
from typing import Self

ERRORS_ON_A_BAD_CARD = 28


@dataclass(slots=True)
class Card:
    uuid: str = field(default_factory=lambda: f"GPU-{uuid.uuid4()}")
    serial: str = field(default_factory=lambda: f"132{secrets.randbelow(10**10):010}")
    lifetime_errors: int = 0
    volatile_errors: int = 0  # since the driver was loaded

    def fail(self) -> None:
        self.lifetime_errors += ERRORS_ON_A_BAD_CARD
        self.volatile_errors += ERRORS_ON_A_BAD_CARD


@dataclass(slots=True, eq=False)
class Host:
    cards: list[Card]

    @classmethod
    def with_cards(cls, count: int, *, bad: bool) -> Self:
        host = cls([Card() for _ in range(count)])
        if bad:
            # The last one, so that a probe that reads only the first GPU is caught out.
            host.cards[-1].lifetime_errors = ERRORS_ON_A_BAD_CARD
        return host

    @property
    def bad(self) -> bool:
        return any(card.lifetime_errors for card in self.cards)
