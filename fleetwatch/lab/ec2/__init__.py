"""A pretend EC2, with the few parts of Auto Scaling and STS that fleetwatch uses."""
