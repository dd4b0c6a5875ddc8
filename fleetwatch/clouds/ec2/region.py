"""Calls to EC2 in one region."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import boto3
import botocore.session
from botocore.client import BaseClient
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ReadTimeoutError
from botocore.loaders import create_loader

from fleetwatch import __version__
from fleetwatch.clouds.calls import LOGIN_SECONDS, REQUEST_SECONDS, TIMED_OUT, Reader
from fleetwatch.clouds.ec2.errors import SIGN_IN, refusal
from fleetwatch.clouds.ec2.pacing import Pacer
from fleetwatch.clouds.ec2.threads import Threads
from fleetwatch.clouds.reporting import error
from fleetwatch.config.settings import Ec2Fleet
from fleetwatch.model.machine import Action
from fleetwatch.model.operation import Trouble

Json = dict[str, Any]

# The call, then its bucket's size and refill per second, as AWS documents them.
_ACTIONS = {
    Action.START: ("start_instances", 5, 2),
    Action.STOP: ("stop_instances", 50, 5),
    Action.REBOOT: ("reboot_instances", 50, 5),
}
_PAGE_SIZE = 1000
_THREADS = 4  # for reads, and as many for actions
_CONFIG = Config(
    retries={"mode": "standard", "total_max_attempts": 1},
    connect_timeout=10,
    read_timeout=REQUEST_SECONDS,
    max_pool_connections=2 * _THREADS,
    user_agent_extra=f"fleetwatch/{__version__}",
)
_API_MODELS = create_loader()  # EC2's is megabytes of JSON, so every session shares one copy


@dataclass(frozen=True, slots=True)
class _Login:
    client: BaseClient
    credentials: Credentials


class Region:
    def __init__(self, name: str, fleet: Ec2Fleet) -> None:
        self.name = name
        self._endpoint_url = fleet.endpoint_url
        self._ca_file = fleet.ca_file
        self._login: _Login | None = None
        self._login_lock = asyncio.Lock()
        self._reader = Reader("EC2")
        # Apart, so that slow listings never hold up a start.
        self._read_threads = Threads(_THREADS)
        self._action_threads = Threads(_THREADS)
        self._pacers = {action: Pacer(*rate) for action, (_, *rate) in _ACTIONS.items()}

    async def read(self, method: str, **parameters: Any) -> Json:
        send = partial(self._call, self._read_threads, method, parameters)
        return await self._reader.read(method, send)

    async def pages(self, method: str, **parameters: Any) -> AsyncIterator[Json]:
        """One call a page, where boto3's paginator could be neither retried nor cancelled."""
        visited = set()
        while True:
            page = await self.read(method, MaxResults=_PAGE_SIZE, **parameters)
            yield page
            if not (token := page.get("NextToken")):
                return
            if token in visited:
                raise error(Trouble.UNCERTAIN, "BadAnswer", "EC2's pages run in a circle")
            visited.add(token)
            parameters["NextToken"] = token

    async def act(self, action: Action, instance_id: str, *, force: bool) -> None:
        """One request, for one id: a bad id would fail the others in its call."""
        parameters: Json = {"InstanceIds": [instance_id]}
        if force and action is Action.STOP:
            parameters["Force"] = True
        await self._client(self._action_threads)  # or turns would pile up behind a slow login
        await self._pacers[action].turn()
        await self._call(self._action_threads, _ACTIONS[action][0], parameters)

    def close(self) -> None:
        login, self._login = self._login, None
        if login:
            login.client.close()

    async def _call(self, threads: Threads, method: str, parameters: Json) -> Json:
        call: Callable[..., Json] = getattr(await self._client(threads), method)
        try:
            return await threads.run(partial(call, **parameters))
        except ClientError as cause:
            problem = refusal(cause, self.name)
            if problem.failure.kind is Trouble.CREDENTIALS:
                self._login = None  # a new session reads the credentials afresh
            raise problem from None
        except BotoCoreError as cause:
            code = TIMED_OUT if isinstance(cause, ReadTimeoutError) else "Unreachable"
            raise error(Trouble.UNCERTAIN, code, f"EC2 in {self.name}: {cause}") from None

    async def _client(self, threads: Threads) -> BaseClient:
        """A client with fresh credentials. A failure here is known to have sent nothing."""
        try:
            async with asyncio.timeout(LOGIN_SECONDS):
                async with self._login_lock:
                    login = self._login = self._login or await threads.run(self._sign_in)
                await threads.run(login.credentials.get_frozen_credentials)
        except Exception as cause:
            self._login = None
            detail = f"cannot sign in to AWS: {str(cause) or 'no credentials in time'}"
            raise error(Trouble.CREDENTIALS, "SignInFailed", detail, SIGN_IN) from None
        return login.client

    def _sign_in(self) -> _Login:
        core = botocore.session.get_session()
        session = boto3.Session(botocore_session=core, region_name=self.name)
        core.register_component("data_loader", _API_MODELS)
        if self._ca_file:  # on the session, so that it also serves STS and SSO
            core.set_config_variable("ca_bundle", str(self._ca_file))
        credentials = session.get_credentials()
        if credentials is None:
            raise NoCredentialsError
        client = session.client("ec2", endpoint_url=self._endpoint_url, config=_CONFIG)
        return _Login(client, credentials)
