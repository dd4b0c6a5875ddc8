"""Stories that the real commands play out against the lab."""
