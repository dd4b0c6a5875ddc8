"""Parsers of the kernel's log and of jobs' logs. They are pure, and their memory is bounded."""
