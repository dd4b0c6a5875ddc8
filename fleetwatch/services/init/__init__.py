"""`fleetwatch init`: from an account to a config."""
