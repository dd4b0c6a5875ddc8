"""Every decision on a job. Like all policy, it does no I/O and reads no clock.

decide     the entry point: one pass over a job; a person's orders; `on_done` and `on_fail`
situation  the inputs of a decision, and the update that it builds
placement  which machines run a job, which of them is its head, and when it may be launched
members    one member: its replies, the loss of its machine, and the next call to it
restart    what a loss or an exit relaunches, and when a generation ends
stalls     when a job has stalled, and which member stopped first
finished   workers that have exited 0 while others still work
adoption   launches found running that the store lacked: which is kept, and which are stopped
status     what `job status` says
"""
