"""A loopback HTTPS server that says what a test tells it to, right or wrong."""

import asyncio
import ipaddress
import json
import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

TOKEN = "the-bearer-token"
HANG = "never answer"
DROP = "close the connection"


@dataclass
class Reply:
    body: object = ""
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    method: str
    name: str  # EC2's Action, or the end of Azure's path
    parameters: dict


class Replay:
    """A scripted cloud: `on` sets its replies, and `requests` holds what it was asked."""

    def __init__(self, folder):
        self.ca_file = _certificate(folder / "replay.pem")
        self.requests = []
        self.logins = []
        self.login = Reply({"access_token": TOKEN, "expires_in": 3600, "token_type": "Bearer"})
        self._replies = {}

    def on(self, name, *replies):
        """Give these replies in turn, and the last one from then on. A bare body is a 200."""
        self._replies[name] = [
            reply if isinstance(reply, Reply) else Reply(reply) for reply in replies
        ]

    def calls(self, name):
        return [call for call in self.requests if call.name == name]

    async def __aenter__(self):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.ca_file)
        server = web.Server(self._handle, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.url = f"https://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _handle(self, request):
        parameters = {**request.query, **await request.post()}
        name = parameters.get("Action") or request.path.rpartition("/")[2]
        if name == "token":
            self.logins.append(parameters)
            reply = self.login
        else:
            name = "statusOnly" if "statusOnly" in parameters else name
            self.requests.append(Request(request.method, name, parameters))
            replies = self._replies.get(name, [Reply(status=404)])
            reply = replies.pop(0) if len(replies) > 1 else replies[0]

        if callable(reply.body):  # it is given the request, as a server that quotes it would see it
            quoted = f"{request.url} {dict(request.headers)} {urlencode(parameters)}"
            reply = reply.body(quoted)
        if reply.body is HANG:
            await asyncio.Event().wait()
        if reply.body is DROP:
            request.transport.abort()
        if isinstance(reply.body, str):
            return web.Response(text=reply.body, status=reply.status, headers=reply.headers)
        return web.json_response(
            text=json.dumps(reply.body), status=reply.status, headers=reply.headers
        )


def _certificate(path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=replay")
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    now, day = datetime.now(UTC), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.write_bytes(private + certificate.public_bytes(pem))
    return path
