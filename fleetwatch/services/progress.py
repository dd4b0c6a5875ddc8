"""How a long command tells a person what is going on."""

from typing import Protocol


class Progress(Protocol):
    def tell(self, news: str) -> None:
        """Something has happened."""

    def show(self, state: str, waited: float, *, in_pipes: bool = True) -> None:
        """How things stand now. It replaces the last state, where it can."""
