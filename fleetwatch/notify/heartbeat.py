"""Ping an outside service, which notifies a person when the pings stop."""

import os

from fleetwatch.config.notify import check_url
from fleetwatch.config.settings import Config
from fleetwatch.notify import channels
from fleetwatch.util.log import log

URL_VARIABLE = "FLEETWATCH_HEARTBEAT_URL"
_TIMEOUT = 5.0


class Heartbeat:
    """The heartbeat URL, if there is one. Only a change between working and failing is logged."""

    def __init__(self, config: Config) -> None:
        self.url = config.heartbeat_url or os.environ.get(URL_VARIABLE, "").strip()
        self._is_failing = False

    async def ping(self) -> None:
        if not self.url:
            return
        try:
            failure = await channels.http_request(check_url(self.url), seconds=_TIMEOUT)
        except ValueError as error:
            failure = channels.Undelivered(f"it {error}")
        if failure and not self._is_failing:
            log.warning("the heartbeat URL cannot be pinged: %s", failure.problem)
        elif self._is_failing and not failure:
            log.warning("the heartbeat URL answers again")
        self._is_failing = failure is not None
