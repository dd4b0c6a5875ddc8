"""SSH connections: who may be dialled, with which key, and for how long."""

import warnings

from cryptography.utils import CryptographyDeprecationWarning

# asyncssh touches old ciphers as it loads. Importing it here first keeps that off the terminal.
with warnings.catch_warnings():
    warnings.simplefilter("ignore", CryptographyDeprecationWarning)
    import asyncssh  # noqa: F401
