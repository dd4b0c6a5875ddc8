"""Gets a token from the SDK's standard chain, and learns which source gave it or why none did."""

import shutil
from typing import Any, NamedTuple

from azure.core.credentials import AccessTokenInfo, TokenRequestOptions
from azure.core.exceptions import ClientAuthenticationError
from azure.identity import CredentialUnavailableError
from azure.identity.aio import DefaultAzureCredential

AZ_SECONDS = 60  # the SDK's own 10 are too few for a cold `az` on a busy machine

_AZ = "AzureCliCredential"
_SOURCE_NAMES = {
    "EnvironmentCredential": "the AZURE_* variables",
    "WorkloadIdentityCredential": "a workload identity",
    "ManagedIdentityCredential": "this machine's managed identity",
    _AZ: "your `az login`",
    "AzurePowerShellCredential": "your Azure PowerShell login",
    "AzureDeveloperCliCredential": "your `azd auth login`",
}


class SignIn(NamedTuple):
    """A token, and where its credentials came from."""

    token: AccessTokenInfo
    source: str  # as written in messages


class _WatchedSource:
    """One source in the chain, and how asking it went. The chain reports that only in prose."""

    def __init__(self, credential: Any) -> None:
        self.kind = type(credential).__name__
        self.was_asked = False
        self.error: Exception | None = None
        self.close = credential.close
        self._credential = credential

    @property
    def name(self) -> str:
        return _SOURCE_NAMES.get(self.kind, self.kind)

    async def get_token_info(self, *scopes: str, options: TokenRequestOptions) -> Any:
        self.was_asked = True
        try:
            return await self._credential.get_token_info(*scopes, options=options)
        except Exception as error:
            self.error = error
            raise


async def sign_in(
    scope: str, tenant: str | None, authority: str | None, ca_file: str | None
) -> SignIn:
    """Raises ClientAuthenticationError, with the reason of the source that matters."""
    # A new chain each time: an old one sticks to the source that worked first, and to the token
    # that Azure has just refused.
    async with DefaultAzureCredential(
        authority=authority,
        additionally_allowed_tenants=[tenant] if tenant else [],
        connection_verify=ca_file or True,
        process_timeout=AZ_SECONDS,
        retry_total=2,
    ) as chain:
        sources: tuple[Any, ...] = tuple(map(_WatchedSource, chain.credentials))
        chain.credentials = sources
        options: TokenRequestOptions = {"tenant_id": tenant} if tenant else {}
        try:
            token = await chain.get_token_info(scope, options=options)
        except ClientAuthenticationError:
            asked = [source for source in sources if source.was_asked]
            raise ClientAuthenticationError(_why_none_worked(asked)) from None
    return SignIn(token, next(source.name for source in reversed(sources) if source.was_asked))


def _why_none_worked(asked: list[_WatchedSource]) -> str:
    """The chain stops at a source that is set up but broken. It goes on past any error of `az`."""
    source: _WatchedSource | None = asked[-1]
    if len(asked) > 1 and isinstance(asked[-1].error, CredentialUnavailableError):
        source = next((tried for tried in asked if tried.kind == _AZ and shutil.which("az")), None)
    if source is None:
        return "no source of credentials is set up, or its login has expired"
    reason = str(source.error).partition("\nTo mitigate this issue")[0]
    return f"{source.name} did not work: {reason}"
