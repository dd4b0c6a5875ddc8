"""`exec`: one command on many machines at once."""
