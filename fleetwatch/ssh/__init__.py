"""SSH to machines. Other packages use `client`.

client       run a script on a machine
pool         opening connections, and keeping them open
route        where a connection goes, by our settings and ~/.ssh/config
ssh_config   what ~/.ssh/config says of a host, as OpenSSH reads it
login        the handshake, with its retries
host_keys    which host keys are accepted
client_keys  our own keys and certificates
bastion      connecting through `ssh.bastion` or a ProxyJump
jump         logging in to the hosts of a ProxyJump
proxy        connecting through a ProxyCommand
errors       why there is no connection, and whose fault that is
"""

import warnings

from cryptography.utils import CryptographyDeprecationWarning

# Importing asyncssh warns about deprecated ciphers, so import it here first with that silenced.
with warnings.catch_warnings():
    warnings.simplefilter("ignore", CryptographyDeprecationWarning)
    import asyncssh  # noqa: F401
