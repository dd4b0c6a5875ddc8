"""Credentials, and the clients that use them. Everything here blocks, so it runs on a thread.

Sessions and clients are boto3's. The botocore session beneath is used for what boto3 has no
argument for: a role that is renewed, shared API models, and settings for the sign-in itself.
"""

import threading
from typing import Any, Literal
from urllib.parse import urlsplit

import boto3
import botocore.session
from botocore.client import BaseClient
from botocore.config import Config
from botocore.credentials import (
    AssumeRoleCredentialFetcher,
    CredentialProvider,
    CredentialResolver,
    Credentials,
    DeferredRefreshableCredentials,
)
from botocore.exceptions import NoCredentialsError
from botocore.loaders import create_loader

from fleetwatch import __version__
from fleetwatch.clouds.calls import REQUEST_SECONDS
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.ec2.skimming import skim_listings
from fleetwatch.util.redaction import remember_secrets

Service = Literal["ec2", "autoscaling", "sts"]

_CONFIG = Config(
    retries={"mode": "standard", "total_max_attempts": 1},
    connect_timeout=10,
    read_timeout=REQUEST_SECONDS,
    max_pool_connections=12,  # one for each of a region's threads
    user_agent_extra=f"fleetwatch/{__version__}",
)
_API_MODELS = create_loader()  # EC2's is megabytes of JSON, so every session shares one copy


class Login:
    """To one region, so that an outage of STS in another is no matter."""

    def __init__(self, fleet: Ec2Fleet, region: str) -> None:
        self._fleet = fleet
        self._region = region
        self._lock = threading.Lock()
        self._session: boto3.Session | None = None
        self._clients: dict[str, BaseClient] = {}

    def client(self, service: Service) -> BaseClient:
        """Its credentials are fresh."""
        with self._lock:
            session = self._session = self._session or self._sign_in()
            if service not in self._clients:
                self._clients[service] = self._connect(session, service)
        _hide(_credentials(session))
        return self._clients[service]

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.close()

    def _sign_in(self) -> boto3.Session:
        own = self._new_session()
        source = _credentials(own)
        if not self._fleet.role_arn:
            return own

        def sts(service: Service, **keys: Any) -> BaseClient:
            _hide(source)
            return self._connect(own, service, **keys)

        # boto3 renews a role only if a profile names it. These are the parts that it then uses.
        name = {"RoleSessionName": "fleetwatch"}  # as CloudTrail will show it
        fetcher = AssumeRoleCredentialFetcher(sts, source, self._fleet.role_arn, name)
        role = DeferredRefreshableCredentials(fetcher.fetch_credentials, "assume-role")
        return self._new_session(role)

    def _new_session(self, role: Credentials | None = None) -> boto3.Session:
        core = botocore.session.Session()
        session = boto3.Session(
            botocore_session=core, profile_name=self._fleet.profile, region_name=self._region
        )
        # Only now, since each boto3.Session lengthens the search path of the loader that it finds.
        core.register_component("data_loader", _API_MODELS)
        # A client's own arguments would not reach the STS and SSO clients that a profile makes.
        core.set_config_variable("sts_regional_endpoints", "regional")
        if self._fleet.ca_file:
            core.set_config_variable("ca_bundle", str(self._fleet.ca_file))
        if role:
            core.register_component("credential_provider", CredentialResolver([_Given(role)]))
        return session

    def _connect(self, session: boto3.Session, service: Service, **keys: Any) -> BaseClient:
        url = self._fleet.endpoint_url
        if url and service != "ec2" and _serves_ec2_alone(url):
            url = None
        client = session.client(service, endpoint_url=url, config=_CONFIG, **keys)
        skim_listings(client)
        return client


class _Given(CredentialProvider):
    METHOD = "assume-role"

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    def load(self) -> Any:
        return self._credentials


def _credentials(session: boto3.Session) -> Credentials:
    credentials: Credentials | None = session.get_credentials()
    if credentials is None:
        raise NoCredentialsError
    return credentials


def _hide(credentials: Credentials) -> None:
    keys = credentials.get_frozen_credentials()  # renews them if they are about to expire
    remember_secrets(keys.access_key, keys.secret_key, keys.token)


def _serves_ec2_alone(url: str) -> bool:
    """AWS names such an endpoint for its service. A gateway or an emulator serves them all."""
    return not {"ec2", "ec2-fips"}.isdisjoint((urlsplit(url).hostname or "").split("."))
