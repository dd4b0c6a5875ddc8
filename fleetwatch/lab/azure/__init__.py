"""A pretend Azure: sign-in, virtual machines, their addresses, and the Activity Log."""
