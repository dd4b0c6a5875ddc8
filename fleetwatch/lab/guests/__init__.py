"""The inside of the machines: their files, their GPUs as the driver shows them, and SSH."""

from fleetwatch.lab.guests.guests import SSH_USER, Guests

__all__ = ["SSH_USER", "Guests"]
