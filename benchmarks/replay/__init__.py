"""Replay a public trace of evictions or faults under four policies, and count the useful hours.

`traces` reads the file, and `causes` says what a guest shows of each fault. `world` is the cloud
in which each of the `policies` runs. `workloads` turns what its machines did into figures.
docs/contributing/benchmarks.md has the method.
"""
