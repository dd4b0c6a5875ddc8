"""SSH to machines. Other packages use `client`.

client       run a script on a machine
pool         the connections that stay open, and the making of new ones
route        where a connection goes, by our settings and ~/.ssh/config
login        the handshake, with its retries
host_keys    which host keys are accepted
client_keys  our own keys and certificates
bastion      a way in through `ssh.bastion` or a ProxyJump
proxy        a way in through a ProxyCommand
errors       why there is no connection, and whose fault that is
"""

import warnings

from cryptography.utils import CryptographyDeprecationWarning

# asyncssh touches old ciphers as it loads. Importing it here first keeps that off the terminal.
with warnings.catch_warnings():
    warnings.simplefilter("ignore", CryptographyDeprecationWarning)
    import asyncssh  # noqa: F401
