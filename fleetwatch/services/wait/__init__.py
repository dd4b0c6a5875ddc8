"""`wait` and `hosts`: hand over the machines that are good."""
