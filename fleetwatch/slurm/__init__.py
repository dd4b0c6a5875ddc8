"""Talking to Slurm, through its own commands.

`client` runs them, `parse` reads what they print, and `hooks` is the built-in `cordon` and
`uncordon`. `via` runs them on another host, and is the only part that imports SSH.
"""
