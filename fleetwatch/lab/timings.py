"""How long things take."""

from dataclasses import dataclass
from typing import Self


@dataclass(slots=True)
class Timings:
    """Seconds. They are read when needed, so they can be changed while the lab runs."""

    start: float = 2
    stop: float = 2
    boot: float = 2  # from the cloud saying "running" to SSH answering
    spot_request_lag: float = 1  # from "stopped" to the spot request allowing a start
    ec2_restart: float = 3  # before EC2 acts by itself on a stopped instance
    activity_log_lag: float = 3
    listing_lag: float = 0  # how far a listing trails a direct read of the same machine
    smi: float = 0  # for nvidia-smi to print its report

    @classmethod
    def quick(cls) -> Self:
        return cls(
            start=0.1,
            stop=0.1,
            boot=0.1,
            spot_request_lag=0.1,
            ec2_restart=0.1,
            activity_log_lag=0.1,
        )
