"""Tokens from the SDK's standard chain, fetched apart from the calls that carry them.

Kept apart, a login that fails or hangs is known to have sent nothing to a machine.
"""

import asyncio
import ipaddress
import os
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from azure.core.credentials import AccessTokenInfo
from azure.identity import AzureAuthorityHosts
from azure.identity.aio import DefaultAzureCredential

from fleetwatch.clouds.calls import LOGIN_SECONDS
from fleetwatch.clouds.reporting import error
from fleetwatch.model.operation import Trouble
from fleetwatch.util.redaction import remember_secrets

PUBLIC_CLOUD = "https://management.azure.com"
SIGN_IN = (
    "run `az login`, use a managed identity, "
    "or set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET"
)
_SOVEREIGN_AUTHORITIES = {
    "management.chinacloudapi.cn": AzureAuthorityHosts.AZURE_CHINA,
    "management.usgovcloudapi.net": AzureAuthorityHosts.AZURE_GOVERNMENT,
}
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")  # OpenSSL reads SSL_CERT_FILE itself
_RENEW_EARLY_SECONDS = 120


class Audience(NamedTuple):
    """Whom a token is for. Each service is its own, in each of Azure's clouds."""

    scope: str
    authority: str | None  # who issues it; None is the SDK's default, the public cloud's


def arm_audience(endpoint: str) -> Audience:
    """A test server on loopback plays the public cloud."""
    host = urlsplit(endpoint).hostname or ""
    try:
        loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = host == "localhost"
    resource = PUBLIC_CLOUD if loopback else f"https://{host}"
    return Audience(f"{resource}/.default", _SOVEREIGN_AUTHORITIES.get(host))


class Login:
    """A token for one audience, renewed as it expires."""

    def __init__(self, audience: Audience, ca_file: Path | None, authority: str | None) -> None:
        ca_files = [ca_file, *map(os.environ.get, _CA_VARIABLES)]
        self.ca_file = next((str(path) for path in ca_files if path), None)
        self._scope = audience.scope
        self._authority = authority or os.environ.get("AZURE_AUTHORITY_HOST") or audience.authority
        self._token: AccessTokenInfo | None = None
        self._lock = asyncio.Lock()

    async def token(self) -> str:
        try:
            async with asyncio.timeout(LOGIN_SECONDS), self._lock:
                if not self._token or self._token.expires_on < time.time() + _RENEW_EARLY_SECONDS:
                    self._token = await self._sign_in()
                    remember_secrets(self._token.token)
                return self._token.token
        except Exception as cause:
            detail = f"cannot sign in to Azure: {_reason(cause)}"
            raise error(Trouble.CREDENTIALS, "SignInFailed", detail, SIGN_IN) from None

    def forget(self) -> None:
        self._token = None

    async def _sign_in(self) -> AccessTokenInfo:
        # A new chain each time: an old one sticks to the source that worked first, and to the
        # token that Azure has just refused.
        async with DefaultAzureCredential(
            authority=self._authority,
            connection_verify=self.ca_file or True,
            retry_total=2,
        ) as credential:
            return await credential.get_token_info(self._scope)


def _reason(cause: Exception) -> str:
    """The chain reports on every source it tried, and stops at one that is set up but broken."""
    if isinstance(cause, TimeoutError):
        return f"no token within {LOGIN_SECONDS} s"
    attempts = str(cause).partition("\nTo mitigate this issue")[0].split("\n\t")
    if attempts[-1].startswith("AzureDeveloperCliCredential") and len(attempts) > 2:
        return "no source of credentials is set up, or its login has expired"
    return attempts[-1]
