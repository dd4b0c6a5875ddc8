"""An HTTP and an SMTP server on loopback, which keep what they are sent."""

import asyncio
import email
import email.policy
import socket

from aiohttp import web

SECRET = "s3cr3tT0ken"


class Receiver:
    """An HTTP server with any number of endpoints, each under a name."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.requests = []  # (name, body)
        self.answers = {}  # by name: a status and headers, or "hang"
        self._runner = None

    def url(self, name, scheme="http"):
        return f"{scheme}://127.0.0.1:{self.port}/{name}/{SECRET}"

    def got(self, name):
        return [body for path, body in self.requests if path == name]

    async def start(self):
        app = web.Application()
        app.router.add_route("*", "/{name}/{rest:.*}", self._take)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

    async def stop(self):
        if self._runner:
            await self._runner.cleanup()
        self._runner = None

    async def _take(self, request):
        name = request.match_info["name"]
        answer = self.answers.get(name, (200, {}))
        self.requests.append((name, await request.json() if request.can_read_body else None))
        if answer == "hang":
            await asyncio.Event().wait()
        return web.Response(status=answer[0], headers=answer[1], text="ok")


class Smtp:
    def __init__(self):
        self.mail = []

    async def serve(self, reader, writer):
        writer.write(b"220 ready\r\n")
        while (verb := (await reader.readline())[:4].upper()) not in (b"", b"QUIT"):
            if verb == b"DATA":
                writer.write(b"354 go on\r\n")
                raw = (await reader.readuntil(b"\r\n.\r\n"))[:-3]
                self.mail.append(email.message_from_bytes(raw, policy=email.policy.default))
            writer.write(b"250 ok\r\n")
        writer.write(b"221 bye\r\n")
        writer.close()
