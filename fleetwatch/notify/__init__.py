"""Deliver what happens to those who read it: notifications, the heartbeat and the event log."""
