"""How far behind a cloud's answers may be, and how often it may be asked."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Lags:
    """In seconds. Each default is the worst that any cloud is known to show.

    A longer figure only makes fleetwatch wait longer before it acts on a guess.
    """

    audit_log: float = 32 * 60  # until a cloud event has surely been logged, and read by us
    audit_log_usually: float = 20 * 60
    stale_reads: float = 60  # a direct read may go on showing a state that has passed
    late_request: float = 15 * 60  # a request that got no answer may still be carried out
    between_reads: float = 10  # of one machine, at a pace that its rate limit allows for ever
