"""Frozen values that all layers share. Times are in seconds, by the steady clock unless noted.

Many are stored as JSON under their field names, so those names and their enums' values never
change: add a field with a default. tests/compatibility pins them all.
"""
