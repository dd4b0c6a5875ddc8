"""The truth: records, leases, host keys and events, changed in whole transactions."""
