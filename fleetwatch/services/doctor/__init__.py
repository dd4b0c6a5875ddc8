"""`fleetwatch doctor`: test a set-up, and change nothing."""
