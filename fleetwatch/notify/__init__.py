"""Deliver events to their readers: notifications, the heartbeat and the event log."""
