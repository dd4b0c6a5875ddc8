"""The work of the commands that do more than read: wait, exec, doctor, init and orders."""
