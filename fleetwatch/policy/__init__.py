"""Every decision, as pure functions of observations, history, settings and the time."""
