"""The options of `init`, validated like config keys, and the clouds that they select.

This module is separate from `init` because `init --help` loads it, to list each provider's options.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fleetwatch import clouds
from fleetwatch.clouds.provider import Discovery, FleetKeys, InitOption, OptionError, trial_fleet
from fleetwatch.config.settings import Fleet, SshSettings
from fleetwatch.services import UsageError
from fleetwatch.util.text import plain


def discoveries() -> dict[str, Discovery]:
    """The `Discovery` of each provider that has one, by name. Hosts in no cloud come last."""
    providers = sorted(
        clouds.providers().values(), key=lambda provider: not provider.fleet_class.has_cloud
    )
    return {provider.name: provider.discovery for provider in providers if provider.discovery}


def cloud_names() -> list[str]:
    """The choices for --cloud. A cloud with no discovery is included, to get a helpful error."""
    return list(dict.fromkeys([*discoveries(), *clouds.providers()]))


def provider_options() -> list[InitOption]:
    """Every provider's options. An option that several providers share is listed once."""
    options = (option for discovery in discoveries().values() for option in discovery.options)
    return list({option.key: option for option in options}.values())


def accounts_to_read(cloud: str | None, typed: Mapping[str, Any]) -> list[FleetKeys]:
    """For each cloud to look at, the keys that were typed for it. None means "not typed"."""
    given = _given(typed)
    if "tags" in given:
        given["tags"] = dict(map(_tag, given["tags"]))
    names = [cloud] if cloud else _implied_by(given) or _signed_in()
    if cloud and cloud not in discoveries():
        raise UsageError(f'init cannot look at {cloud}; write a [[fleet]] with cloud = "{cloud}"')
    fields = {name: clouds.providers()[name].fleet_class.model_fields for name in names}
    for key in given:
        takers = [name for name in names if key in fields[name]]
        if not takers:
            raise UsageError(f"{_flag(key)} does not apply to {' or '.join(names)}; remove it")
        if key == "endpoint_url" and len(takers) > 1:
            raise UsageError("--endpoint-url serves one cloud; say which with --cloud")
    for name in names:
        for option in discoveries()[name].options:
            if option.is_required and option.key not in given:
                raise UsageError(f"--cloud {name} needs {option.flag}")
    return [
        {"cloud": name} | {key: value for key, value in given.items() if key in fields[name]}
        for name in names
    ]


def checked_ssh_keys(typed: Mapping[str, Any]) -> FleetKeys:
    from fleetwatch.ssh.client_keys import check_key  # here, so that `init --help` loads no SSH

    given = _given(typed)
    with blaming_options():
        SshSettings.model_validate(given, context={"folder": Path.cwd(), "check_key": check_key})
    return given


def fleet_class_of(keys: FleetKeys) -> type[Fleet]:
    return clouds.providers()[keys["cloud"]].fleet_class


def fleet_of(keys: FleetKeys) -> Fleet:
    with blaming_options():
        return trial_fleet(fleet_class_of(keys), keys)


@contextmanager
def blaming_options() -> Iterator[None]:
    """Report an invalid config key as an error in the command-line option that set it."""
    try:
        yield
    except OptionError as error:
        raise UsageError(str(error)) from None
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        subject = f"{_flag(str(first['loc'][0]))} {first['input']}" if first["loc"] else "the fleet"
        raise UsageError(plain(f"{subject} {problem}")) from None


def nothing_found_hint() -> str:
    flags = [option.flag for option in provider_options() if option.picks_place]
    return f"look elsewhere with {_one_of(flags)}"


def _given(typed: Mapping[str, Any]) -> FleetKeys:
    """Drop unset options. Make paths absolute, as a config's paths are relative to its folder."""
    given = {key: value for key, value in typed.items() if value not in (None, [])}
    for key in given.keys() & {"key", "ca_file"}:
        if not given[key].startswith("~"):
            given[key] = os.path.abspath(given[key])
    return given


def _implied_by(given: FleetKeys) -> list[str]:
    return [
        name
        for name, discovery in discoveries().items()
        if any(option.key in given and not option.is_shared for option in discovery.options)
    ]


def _signed_in() -> list[str]:
    if names := [name for name, discovery in discoveries().items() if discovery.is_signed_in()]:
        return names
    logins = {name: found.login_commands for name, found in discoveries().items()}
    commands = [f"`{command}`" for commands in logins.values() for command in commands]
    flags = [f"--cloud {name}" for name, commands in logins.items() if commands]
    raise UsageError(
        f"found no sign of a cloud login. Run {_one_of(commands)} first. "
        f"On a VM with an identity of its own, add {_one_of(flags)}. "
        "For hosts in no cloud, add --host."
    )


def _tag(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise UsageError(f"--tag {plain(text)} is not KEY=VALUE; write one such as role=gpu")
    return key, value


def _flag(key: str) -> str:
    flags = {"tags": "--tag"} | {option.key: option.flag for option in provider_options()}
    return flags.get(key, f"--{key.replace('_', '-')}")


def _one_of(words: Sequence[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last
