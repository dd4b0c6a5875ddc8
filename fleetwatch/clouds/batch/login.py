"""Batch is an audience of its own, in each of Azure's clouds."""

from urllib.parse import urlsplit

from azure.identity import AzureAuthorityHosts

from fleetwatch.clouds.azure.login import Audience

_SOVEREIGN = {
    ".batch.chinacloudapi.cn": ("batch.chinacloudapi.cn", AzureAuthorityHosts.AZURE_CHINA),
    ".batch.usgovcloudapi.net": (
        "batch.core.usgovcloudapi.net",
        AzureAuthorityHosts.AZURE_GOVERNMENT,
    ),
}


def audience(account_url: str) -> Audience:
    host = urlsplit(account_url).hostname or ""
    resource, authority = next(
        (cloud for suffix, cloud in _SOVEREIGN.items() if host.endswith(suffix)),
        ("batch.core.windows.net", None),
    )
    return Audience(f"https://{resource}//.default", authority)  # its name ends in a slash
