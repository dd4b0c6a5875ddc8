from dataclasses import dataclass

from fleetwatch.model.gpu import Gpu


@dataclass(frozen=True, slots=True)
class Reading:
    """What one of nvidia-smi's formats gave."""

    gpus: tuple[Gpu, ...] = ()
    flaw: str = ""  # why it is not the whole truth; completes "the report ..."
