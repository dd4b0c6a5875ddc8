"""`drill`: one repair of a healthy machine, watched, to show that fleetwatch can do its job there.

`plan` finds the machine and says what the drill will cost. `run` gives the order and watches it.
`result` words what was found, and `recording` keeps the answers for a bug report.
"""
