"""The tasks: one lister per account, one watcher per machine, one arbiter per fleet."""
