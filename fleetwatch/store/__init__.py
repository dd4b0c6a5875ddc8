"""All that fleetwatch remembers: records, documents, leases, holds, orders, host keys and events.

`Store` is the entry point. It runs portable SQL on a `Database`, which is SQLite or PostgreSQL.
"""
