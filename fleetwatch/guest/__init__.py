"""What runs on a machine, and the parsers of what it prints.

`prober` joins the `probes` into one script and runs it over SSH. `nvidia` and `logs` parse what
comes back, and `saved` applies them to a file. `tripwire` follows logs between probes. `hooks`,
`exec` and `jobs` run the user's commands.
"""
