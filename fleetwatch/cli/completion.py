"""Shell completion. Each shell's script hands over the words typed so far, and shows the reply.

Typer's own scripts are not used: the shell would evaluate the reply, which has names from a cloud.
"""

import re
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

REQUEST = "__complete"

_SAFE = re.compile(r"[\w-][\w./-]*", re.ASCII)  # needs no quoting in any shell
_KINDS_OF_NAME = {  # what an option or argument may name
    "fleet": ("fleet",),
    "machine": ("machine",),
    "machines": ("machine",),
    "job": ("job",),
    "names": ("fleet", "machine"),
    "name": ("fleet", "machine", "job"),
}


class Shell(StrEnum):
    """A shell for which there is a script."""

    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"


_SCRIPTS = {
    Shell.BASH: f"""\
_fleetwatch() {{
    mapfile -t COMPREPLY < <(fleetwatch {REQUEST} "${{COMP_WORDS[@]:1:COMP_CWORD}}" 2>/dev/null)
}}
complete -o default -F _fleetwatch fleetwatch""",
    Shell.ZSH: f"""\
#compdef fleetwatch
_fleetwatch() {{
    local -a found
    found=(${{(f)"$(fleetwatch {REQUEST} "${{(@Q)words[2,CURRENT]}}" 2>/dev/null)"}})
    if (( $#found )); then compadd -a found; else _files; fi
}}
if [[ $funcstack[1] == _fleetwatch ]]; then _fleetwatch; else compdef _fleetwatch fleetwatch; fi""",
    Shell.FISH: f"""\
function __fleetwatch
    set -l before (commandline -opc)
    set -l word (commandline -ct)
    set -l found (fleetwatch {REQUEST} $before[2..] "$word" 2>/dev/null)
    if set -q found[1]
        printf '%s\\n' $found
    else
        __fish_complete_path "$word"
    end
end
complete -c fleetwatch -f -a '(__fleetwatch)'""",
}


def completion(shell: Annotated[Shell, typer.Argument(help="Your shell.")]) -> None:
    """Print a script that completes commands, options, fleets, machines and jobs.

    Load it from ~/.bashrc, or from ~/.zshrc after compinit. For fish, save it as
    ~/.config/fish/completions/fleetwatch.fish.

    Example: source <(fleetwatch completion bash)
    """
    typer.echo(_SCRIPTS[shell])


def candidates(app: typer.Typer, words: Sequence[str]) -> list[str]:
    """The completions of the last word. If there are none, the shell offers files."""
    before = [word for word in words[:-1] if word != "="]  # bash splits --option=value in three
    typed = words[-1] if words else ""
    if "--" in before:
        return []
    if typed.startswith("--") and "=" in typed:
        flag, _, typed = typed.partition("=")
        return [f"{flag}={value}" for value in candidates(app, [*before, flag, typed])]

    command: Any = typer.main.get_command(app)
    path: list[str] = []
    needs_value = None  # the option whose value comes next
    config, arguments = None, 0
    for word in before:
        flag, equals, value = word.partition("=")
        if needs_value is not None:
            config = word if needs_value.name == "config" else config
            needs_value = None
        elif option := _options(command).get(flag):
            config = value if option.name == "config" else config
            needs_value = None if equals or option.is_flag else option
        elif word in _commands(command):
            command = _commands(command)[word]
            path.append(word)
        else:
            arguments += 1

    if needs_value is not None:
        offered, typed = _values(needs_value, path, config), typed.removeprefix("=")
    elif typed.startswith("-"):
        offered = ["--help", *(flag for flag in _options(command) if flag.startswith("--"))]
    else:
        offered = list(_commands(command))
        if argument := _next_argument(command, arguments):
            offered += _values(argument, path, config)
    return sorted({word for word in offered if word.startswith(typed) and _SAFE.fullmatch(word)})


def _commands(command: Any) -> dict[str, Any]:
    subcommands = getattr(command, "commands", {})
    return {name: subcommand for name, subcommand in subcommands.items() if not subcommand.hidden}


def _options(command: Any) -> dict[str, Any]:
    """The command's visible options, keyed by each of their flags."""
    return {
        flag: parameter
        for parameter in command.params
        if parameter.param_type_name == "option" and not parameter.hidden
        for flag in parameter.opts
    }


def _next_argument(command: Any, given: int) -> Any:
    """The argument that takes the next word, once `given` words have been taken."""
    arguments = (param for param in command.params if param.param_type_name == "argument")
    for position, argument in enumerate(arguments):
        if position == given or argument.nargs == -1:
            return argument
    return None


def _values(parameter: Any, path: Sequence[str], config: str | None) -> list[str]:
    choices = [item.value for item in parameter.shell_complete(None, "") if item.type == "plain"]
    if choices:
        return [choice for choice in choices if choice]
    label = parameter.opts[0].lstrip("-")
    if path[:1] == ["lab"] or label not in _KINDS_OF_NAME:
        return []
    is_job_name = path[:1] == ["job"] and label == "name"
    return _names(config, ("job",) if is_job_name else _KINDS_OF_NAME[label])


def _names(given: str | None, kinds: Sequence[str]) -> list[str]:
    """Read the names from local files only: a key press must not wait for the network."""
    from fleetwatch.clouds import load_config
    from fleetwatch.config import source
    from fleetwatch.store import sqlite

    try:
        config = load_config(source.find(Path(given) if given else None))
    except source.ConfigError:
        return []
    names = [fleet.name for fleet in config.fleet if "fleet" in kinds]
    names += [job.name for job in config.job if "job" in kinds]
    if "machine" in kinds and not config.store:
        names += sqlite.machine_names(config.state_dir)
    return [name for name in names if not name.startswith("-")]
