"""Hosts from a list, in no cloud that fleetwatch knows."""
