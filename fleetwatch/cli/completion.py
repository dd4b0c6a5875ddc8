"""Shell completion. Each shell's script hands over the words typed so far, and shows the reply.

Typer's own scripts would have the shell evaluate the reply, which holds names from a cloud.
"""

import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

REQUEST = "__complete"

_SAFE = re.compile(r"[\w-][\w./-]*", re.ASCII)  # needs no quoting in any shell
_NAMED_BY = {  # an option or argument
    "fleet": ("fleet",),
    "machine": ("machine",),
    "job": ("job",),
    "names": ("fleet", "machine"),
    "name": ("fleet", "machine", "job"),
}


class Shell(StrEnum):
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
    """For the last word. With none, the shell offers files."""
    # bash splits --option=value into three words.
    *before, typed = [each for each in words[:-1] if each != "="] + list(words[-1:] or [""])
    if "--" in before:
        return []
    if typed.startswith("--") and "=" in typed:
        flag, _, typed = typed.partition("=")
        return [f"{flag}={each}" for each in candidates(app, [*before, flag, typed])]
    command: Any = typer.main.get_command(app)
    path: list[str] = []
    waiting, config, arguments = None, None, 0
    for word in before:
        name, equals, value = word.partition("=")
        if waiting is not None:
            config, waiting = (word if waiting.name == "config" else config), None
        elif option := next((each for each in _options(command) if name in each.opts), None):
            config = value if option.name == "config" else config
            waiting = None if equals or option.is_flag else option
        elif word in _commands(command):
            command = _commands(command)[word]
            path.append(word)
        else:
            arguments += 1

    offered: Iterable[str]
    if waiting is not None:
        offered, typed = _values(waiting, path, config), typed.removeprefix("=")
    elif typed.startswith("-"):
        offered = [
            "--help",
            *(it for each in _options(command) for it in each.opts if it[1] == "-"),
        ]
    else:
        places = [each for each in command.params if each.param_type_name == "argument"]
        due = [each for at, each in enumerate(places) if at == arguments or each.nargs == -1]
        offered = [*_commands(command), *(_values(due[0], path, config) if due else ())]
    return sorted({each for each in offered if each.startswith(typed) and _SAFE.fullmatch(each)})


def _commands(command: Any) -> dict[str, Any]:
    return {
        name: each for name, each in getattr(command, "commands", {}).items() if not each.hidden
    }


def _options(command: Any) -> list[Any]:
    return [each for each in command.params if each.param_type_name == "option" and not each.hidden]


def _values(parameter: Any, path: Sequence[str], config: str | None) -> list[str]:
    if choices := [
        each.value for each in parameter.shell_complete(None, "") if each.type == "plain"
    ]:
        return [each for each in choices if each]
    label = parameter.opts[0].lstrip("-")
    if path[:1] == ["lab"] or label not in _NAMED_BY:
        return []
    return _names(config, ("job",) if (path[:1], label) == (["job"], "name") else _NAMED_BY[label])


def _names(given: str | None, kinds: Sequence[str]) -> list[str]:
    """From local files alone: a key press must not wait for a network."""
    from fleetwatch.clouds import load_config
    from fleetwatch.config import source
    from fleetwatch.store import sqlite

    try:
        config = load_config(source.find(Path(given) if given else None))
    except source.ConfigError:
        return []
    names = [each.name for each in config.fleet if "fleet" in kinds]
    names += [each.name for each in config.job if "job" in kinds]
    if "machine" in kinds and not config.store:
        names += sqlite.machine_names(config.state_dir)
    return [each for each in names if not each.startswith("-")]
