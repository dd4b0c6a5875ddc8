"""Keeps a fleet of spot and GPU VMs working. Every module but `lab` is internal."""

__version__ = "0.1.0"
