"""Where Azure's SDK will find credentials."""

import os

from fleetwatch.clouds.credentials import CredentialSource, first_set, text_if_readable

_VARIABLES = ("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_FEDERATED_TOKEN_FILE")


def source() -> CredentialSource | None:
    if variable := first_set(_VARIABLES):
        return CredentialSource("the AZURE_* variables", variable)
    folder = os.environ.get("AZURE_CONFIG_DIR") or "~/.azure"
    # `az logout` keeps the file, with an empty list of subscriptions.
    if '"id"' in text_if_readable(f"{folder}/azureProfile.json"):
        return CredentialSource("your `az login`", expires=True)
    return None
