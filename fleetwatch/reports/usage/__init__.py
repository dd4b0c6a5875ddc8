"""The `report` command: what happened over a time, and what it cost."""
