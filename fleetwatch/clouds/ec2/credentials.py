"""Where AWS's SDK will find credentials."""

import os

from fleetwatch.clouds.credentials import CredentialSource, first_set, text_if_readable

_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


def source(profile: str | None = None) -> CredentialSource | None:
    if not profile and (variable := first_set(_VARIABLES)):
        expires = "AWS_SESSION_TOKEN" in os.environ
        return CredentialSource("the AWS_* variables", variable, expires)
    named = profile or os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE")
    name = named or "default"
    settings = _section(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config", name)
    keys = _section(os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials", name)
    if any(key.startswith(("sso_", "login_session")) for key in settings):
        return CredentialSource(f"your SSO session for the AWS profile {name}", expires=True)
    if named or (keys | settings) & {"aws_access_key_id", "credential_process", "role_arn"}:
        return CredentialSource(f"your AWS profile {name}")
    return None


def _section(file: str, profile: str) -> set[str]:
    """The keys that a profile sets. A file that the SDK would refuse is left for it to report."""
    keys, inside = set(), False
    for line in map(str.strip, text_if_readable(file).splitlines()):
        if line.startswith("["):
            inside = line[1:].partition("]")[0].removeprefix("profile ").strip(" \"'") == profile
        elif inside:
            keys.add(line.partition("=")[0].strip().lower())
    return keys
