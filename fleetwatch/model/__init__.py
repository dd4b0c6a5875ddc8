"""Frozen values that every other layer speaks in. Times are seconds since the epoch."""
