"""`fleetwatch init`: from an account to a config."""

import inspect
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services import UsageError
from fleetwatch.util.text import plain, plural

if TYPE_CHECKING:
    from fleetwatch.services.init import ConfigDraft, InitRequest

_T = TypeVar("_T")

_NEXT_COMMANDS = {
    "doctor": "test permissions and SSH",
    "sweep": "check every machine once",
    "run": "keep watching",
}


class Address(StrEnum):
    """Which of a machine's addresses to dial."""

    PRIVATE = "private"
    PUBLIC = "public"


class InitCommand(TyperCommand):
    """Builds `init`'s options on first use: loading the providers would slow the main --help."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        del self.params, self.callback  # so that __getattr__ is asked for them

    def __getattr__(self, name: str) -> Any:
        if name not in ("params", "callback"):
            raise AttributeError(name)
        builder = typer.Typer(add_completion=False, rich_markup_mode=None)
        builder.command()(_with_provider_options(init))
        built = typer.main.get_command(builder)
        self.params, self.callback = built.params, built.callback
        return getattr(self, name)


def _with_provider_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --cloud and each provider's options to the signature that Typer reads."""
    from fleetwatch.clouds.provider import InitOption
    from fleetwatch.services.init_options import cloud_names, provider_options

    def parameter(name: str, kind: Any, option: Any) -> inspect.Parameter:
        annotation = Annotated[kind | None, option]
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )

    def parameter_for(option: InitOption) -> inspect.Parameter:
        declared = typer.Option(option.flag, metavar=option.metavar, help=option.help)
        return parameter(option.key, list[str] if option.repeats else str, declared)

    choices = StrEnum("Cloud", {name: name for name in cloud_names()})  # type: ignore[misc]
    cloud = parameter(
        "cloud", choices, typer.Option(help="Default: each that you are signed in to.")
    )
    own = [parameter_for(option) for option in provider_options() if not option.is_shared]
    shared = [parameter_for(option) for option in provider_options() if option.is_shared]
    *common, _provider_keys = inspect.signature(command).parameters.values()
    at = [declared.name for declared in common].index("ca_file")
    parameters = [cloud, *own, *common[:at], *shared, *common[at:]]

    def with_options(**options: Any) -> None:
        command(**options)

    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {declared.name: declared.annotation for declared in parameters}
    return with_options


def init(
    *,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Select by this tag.")
    ] = None,
    pick: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Take this proposal, or `all`. Default: those with spot or GPU machines.",
        ),
    ] = None,
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="For SSH. Default: as the cloud says.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="FILE", help="Default: the agent and ~/.ssh/config.")
    ] = None,
    port: Annotated[int | None, typer.Option(metavar="N", help="For SSH. Default: 22.")] = None,
    bastion: Annotated[
        str | None, typer.Option(metavar="HOST", help="Reach them through this user@host:port.")
    ] = None,
    address: Annotated[
        Address | None,
        typer.Option(
            help="The address for SSH. Default: public, if you seem to be on another network."
        ),
    ] = None,
    endpoint_url: Annotated[
        str | None, typer.Option(metavar="URL", help="For a sovereign cloud, or the lab.")
    ] = None,
    ca_file: Annotated[str | None, typer.Option(metavar="FILE", help="A private CA.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Ask nothing.")] = False,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="- is standard output.")
    ] = "fleetwatch.toml",
    **provider_keys: Any,
) -> None:
    """Look at your account, and write a config that watches it.

    It only reads the cloud, overwrites no file, and leaves every fleet in observe mode. It asks
    only in a terminal. Give an option again for a second subscription, group, region, host or tag.

    Example: fleetwatch init --resource-group tiles-rg --yes
    """
    from fleetwatch.cli.process import run_and_exit
    from fleetwatch.services.init import InitRequest

    cloud = provider_keys.pop("cloud")
    keys = provider_keys | {"tags": tag, "endpoint_url": endpoint_url, "ca_file": ca_file}
    ssh = {"user": user, "key": key, "port": port, "bastion": bastion, "address": address}
    request = InitRequest(cloud and str(cloud), keys, ssh, pick or ())
    run_and_exit(_init(request, output, may_ask=not yes))


async def _init(request: "InitRequest", output: str, *, may_ask: bool) -> ExitCode:
    from fleetwatch.services.init import create_config_file, draft_config, refuse_to_overwrite

    path = None if output == "-" else Path(os.path.expanduser(output))
    if path:
        refuse_to_overwrite(path)
    draft = await draft_config(request, _Terminal(may_ask))
    if path:
        create_config_file(path, draft.text)
        say(_next_steps(path, draft))
    else:
        say(draft.text.rstrip("\n"))
    return ExitCode.OK if draft.is_complete else ExitCode.ATTENTION


class _Terminal:
    """Prints and prompts on standard error. Without a terminal, each question takes its default."""

    def __init__(self, may_ask: bool) -> None:
        self._asks = may_ask and bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()

    def tell(self, text: str, lead: str = "") -> None:
        from fleetwatch.reports.terminal import wrap_prose

        say(wrap_prose(text, lead), sys.stderr)

    def ask(self, question: str, default: str, read: Callable[[str], _T]) -> _T:
        while self._asks:
            print(f"{question} [{plain(default, 60)}]: ", end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.readline()):
                say("", sys.stderr)
                raise UsageError("nothing was written")
            try:
                return read(line.strip())
            except UsageError as error:
                say(str(error), sys.stderr)
        return read("")


def _next_steps(path: Path, draft: "ConfigDraft") -> str:
    from fleetwatch.config import source
    from fleetwatch.reports.terminal import wrap_prose

    option = f" --config {shlex.quote(str(path))}"
    with suppress(source.ConfigError, OSError):
        option = "" if source.find(None).samefile(path) else option
    wrote = f"Wrote {path}, which watches {', '.join(draft.fleets)}."
    if draft.proposals_left_out:
        wrote += f" It leaves out {plural(draft.proposals_left_out, 'proposal')}; --pick chooses."
    commands = (
        f"  fleetwatch {name + option:{len(option) + 6}}  # {purpose}"
        for name, purpose in _NEXT_COMMANDS.items()
    )
    return "\n".join(
        [
            wrap_prose(wrote),
            wrap_prose(
                'No machine is changed until you set mode = "restart", "ask" or "repair". Next:'
            ),
            "",
            *commands,
        ]
    )
