"""Calls to EC2 and Auto Scaling in one region."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from botocore.client import BaseClient
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError, ReadTimeoutError
from botocore.parsers import ResponseParserError

from fleetwatch.clouds.calls import LOGIN_SECONDS, TIMED_OUT, retried
from fleetwatch.clouds.ec2 import rates
from fleetwatch.clouds.ec2.errors import refusal, sign_in_failure
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.ec2.login import Login, Service
from fleetwatch.clouds.ec2.pulse import Pulse
from fleetwatch.clouds.reporting import error
from fleetwatch.model.operation import Trouble
from fleetwatch.util.threads import DaemonThreads

Json = dict[str, Any]

_AUTO_SCALING = ("set_instance_health", "describe_scaling_activities")
_PAGE_SIZE = 1000
# Each has its own threads and its own place in a queue, so that slow listings hold up nothing else.
_LANES = ("listings", "machines", "actions")
_THREADS = 4  # for each lane


class Region:
    def __init__(self, name: str, fleet: Ec2Fleet) -> None:
        self.name = name
        self.pulse = Pulse()  # of its listings
        self._fleet = fleet
        self._login = Login(fleet, name)
        self._pacer = rates.pacer_for(name, fleet)
        self._threads = {lane: DaemonThreads("ec2", _THREADS) for lane in _LANES}

    async def read(self, method: str, **parameters: Any) -> Json:
        return await retried(partial(self._call, "machines", method, parameters))

    async def pages(self, method: str, **parameters: Any) -> AsyncIterator[Json]:
        """One call a page, where boto3's paginator could be neither retried nor cancelled."""
        visited = set()
        parameters["MaxResults"] = _PAGE_SIZE
        while True:
            page = await retried(partial(self._call, "listings", method, parameters))
            yield page
            if not (token := page.get("NextToken")):
                return
            if token in visited:
                raise error(Trouble.UNCERTAIN, "BadAnswer", "EC2's pages run in a circle")
            visited.add(token)
            parameters["NextToken"] = token

    async def act(self, method: str, **parameters: Any) -> Json:
        """One request, never repeated."""
        return await self._call("actions", method, parameters)

    def close(self) -> None:
        self._login.close()

    async def _call(self, lane: str, method: str, parameters: Json) -> Json:
        threads = self._threads[lane]
        service: Service = "autoscaling" if method in _AUTO_SCALING else "ec2"
        watched = self.pulse.waiting if lane == "listings" else nullcontext
        with watched():  # sign in first, or turns would pile up behind a slow login
            client = await self._client(threads, service)
        async with self._pacer.turn(rates.cost(method, lane)):
            with watched():
                call = partial(getattr(client, method), **parameters)
                return await self._request(threads, service, call)

    async def _request(
        self, threads: DaemonThreads, service: Service, call: Callable[[], Json]
    ) -> Json:
        try:
            return await threads.run(partial(self.pulse.timed, call))
        except ClientError as cause:
            problem = refusal(cause, service, self.name)
            if problem.failure.kind is Trouble.CREDENTIALS:
                self._sign_out()
            raise problem from None
        except ParamValidationError as cause:
            raise error(Trouble.UNSUPPORTED, "InvalidParameter", str(cause)) from None
        except ResponseParserError:  # such as a proxy's error page
            detail = f"EC2 in {self.name} sent an answer that is not XML"
            raise error(Trouble.UNCERTAIN, "BadAnswer", detail) from None
        except BotoCoreError as cause:
            code = TIMED_OUT if isinstance(cause, ReadTimeoutError) else "Unreachable"
            raise error(Trouble.UNCERTAIN, code, f"EC2 in {self.name}: {cause}") from None

    async def _client(self, threads: DaemonThreads, service: Service) -> BaseClient:
        """A failure here is known to have sent nothing."""
        try:
            async with asyncio.timeout(LOGIN_SECONDS):
                return await threads.run(partial(self._login.client, service))
        except Exception as cause:
            self._sign_out()
            raise sign_in_failure(cause, self._fleet) from None

    def _sign_out(self) -> None:
        self._login = Login(self._fleet, self.name)  # which reads the credentials afresh
