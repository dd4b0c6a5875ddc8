"""A pretend Azure and EC2 on loopback, with guests that answer real SSH.

The lab follows the clouds' documents and knows nothing of fleetwatch's own client, so that the
two cannot share a mistake.
"""

from fleetwatch.lab.gateway import Call
from fleetwatch.lab.lab import Lab
from fleetwatch.lab.model import LabError, Power, Timings, Vm

__all__ = ["Call", "Lab", "LabError", "Power", "Timings", "Vm"]
