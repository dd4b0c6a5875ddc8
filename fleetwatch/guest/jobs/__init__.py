"""Launch, watch and stop the commands of jobs on their machines."""
