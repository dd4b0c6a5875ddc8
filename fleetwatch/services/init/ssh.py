"""Guess how to log in to a proposal's machines."""

import ipaddress
import socket
from contextlib import suppress

from fleetwatch.clouds.discovery import Keys
from fleetwatch.model.machine import Power
from fleetwatch.services.init.options import fleet_class_of
from fleetwatch.services.init.proposals import Proposal


def settings_for(proposal: Proposal, given: Keys) -> Keys:
    """The [ssh] keys that were given, over what the cloud's answers suggest."""
    guesses: Keys = {"user": proposal.user} if proposal.user else {}
    running = [machine for machine in proposal.machines if machine.power is Power.RUNNING]
    all_public = running and all(machine.public_address for machine in running)
    has_choice = fleet_class_of(proposal.keys).has_cloud and "bastion" not in given
    if has_choice and all_public and not _is_near(running[0].private_address or ""):
        guesses["address"] = "public"
    return guesses | given


def _is_near(address: str) -> bool:
    """Whether our route there starts in its own /16. Connecting a UDP socket sends nothing."""
    with suppress(OSError, ValueError), socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((str(ipaddress.IPv4Address(address)), 22))
        ours = ipaddress.IPv4Address(route.getsockname()[0])
        return ours.is_loopback or ours in ipaddress.IPv4Network((address, 16), strict=False)
    return False
