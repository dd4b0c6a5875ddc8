"""Deliver events to those who read them."""
