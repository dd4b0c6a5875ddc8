"""Tokens from the SDK's standard chain, fetched apart from the calls that carry them.

Kept apart, a login that fails or hangs is known to have sent nothing to a machine.
"""

import asyncio
import ipaddress
import os
import time
from urllib.parse import urlsplit

from azure.core.credentials import AccessTokenInfo
from azure.identity import AzureAuthorityHosts
from azure.identity.aio import DefaultAzureCredential

from fleetwatch.clouds.azure.errors import SIGN_IN
from fleetwatch.clouds.calls import LOGIN_SECONDS
from fleetwatch.clouds.reporting import error
from fleetwatch.model.operation import Trouble
from fleetwatch.util.redaction import remember_secrets

PUBLIC_CLOUD = "https://management.azure.com"
_SOVEREIGN_AUTHORITIES = {
    "management.chinacloudapi.cn": AzureAuthorityHosts.AZURE_CHINA,
    "management.usgovcloudapi.net": AzureAuthorityHosts.AZURE_GOVERNMENT,
}
_RENEW_EARLY_SECONDS = 120


def token_scope(endpoint: str) -> str:
    """Each cloud is its own audience. A test server on loopback plays the public one."""
    host = urlsplit(endpoint).hostname or ""
    try:
        loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = host == "localhost"
    return f"{PUBLIC_CLOUD}/.default" if loopback else f"https://{host}/.default"


def authority_for(endpoint: str, configured: str | None) -> str | None:
    """Where to sign in. None is the SDK's default, the public cloud's."""
    sovereign = _SOVEREIGN_AUTHORITIES.get(urlsplit(endpoint).hostname or "")
    return configured or os.environ.get("AZURE_AUTHORITY_HOST") or sovereign


class Login:
    def __init__(self, endpoint: str, ca_file: str | None, authority: str | None = None) -> None:
        self._authority = authority
        self._endpoint = endpoint
        self._ca_file = ca_file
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
            authority=authority_for(self._endpoint, self._authority),
            connection_verify=self._ca_file or True,
            retry_total=2,
        ) as credential:
            return await credential.get_token_info(token_scope(self._endpoint))


def _reason(cause: Exception) -> str:
    """The chain reports on every source it tried, and stops at one that is set up but broken."""
    if isinstance(cause, TimeoutError):
        return f"no token within {LOGIN_SECONDS} s"
    attempts = str(cause).partition("\nTo mitigate this issue")[0].split("\n\t")
    if attempts[-1].startswith("AzureDeveloperCliCredential") and len(attempts) > 2:
        return "no source of credentials is set up, or its login has expired"
    return attempts[-1]
