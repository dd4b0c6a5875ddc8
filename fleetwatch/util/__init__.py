"""Helpers that know nothing of fleets: text, back-off, redaction and asyncio."""
