"""What the read-only commands and the web page show, from the store.

`status` is how things stand now. For the past, `interruptions` and `coverage` read the events, and
`timeline`, `usage` (the `report` command) and `why` build on them.
"""
