"""What runs on a machine. Each probe is a shell fragment and a pure parser."""
