"""A pretend EC2: instances and their spot requests."""
