"""Reads the end of a VM's serial log, which boot diagnostics keeps in a blob."""

from urllib.parse import urlsplit

import aiohttp

from fleetwatch.clouds.azure.client import CONSOLE_COST, ArmClient
from fleetwatch.clouds.protocol import bad_answer
from fleetwatch.model.machine import Machine

CONSOLE_VERB = "retrieveBootDiagnosticsData"

_END_BYTES = 64 * 1024  # the blob may hold a gigabyte
_LINK_MINUTES = "5"


async def read_console(arm: ArmClient, machine: Machine) -> str:
    url = arm.url(f"{machine.ref}/{CONSOLE_VERB}", {"sasUriExpirationTimeInMinutes": _LINK_MINUTES})
    link = (await arm.send("POST", url, CONSOLE_COST)).body["serialConsoleLogBlobUri"]
    parts = urlsplit(link)
    if not (arm.owns(link) or (parts.scheme == "https" and ".blob." in (parts.hostname or ""))):
        raise bad_answer("Azure's link to the serial log does not lead to Blob Storage")
    # The link carries its own signature, so our token is not sent with it.
    connector = aiohttp.TCPConnector(ssl=arm.login.tls_context())
    async with aiohttp.ClientSession(connector=connector, trust_env=True) as session:
        async with session.head(link, allow_redirects=False) as answer:
            _require_status(answer, 200)
            size = answer.content_length or 0
        if size == 0:
            return ""
        start = max(size - _END_BYTES, 0)  # Blob Storage takes no range that counts from the end
        headers = {"Range": f"bytes={start}-{size - 1}"}
        async with session.get(link, headers=headers, allow_redirects=False) as answer:
            _require_status(answer, 206)
            return (await answer.content.readexactly(size - start)).decode(errors="replace")


def _require_status(answer: aiohttp.ClientResponse, status: int) -> None:
    if answer.status != status:
        raise bad_answer(f"Blob Storage answered HTTP {answer.status} for the serial log")
