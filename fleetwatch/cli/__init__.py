"""The command line. `commands` lists the commands, and each has a module of its name."""

import errno
import gc
import os
import sys

from fleetwatch import __version__


def _open_closed_streams() -> None:
    """Point a closed standard stream at /dev/null, or the next file opened would take its place."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def main() -> None:
    _open_closed_streams()
    gc.set_threshold(250_000)  # start-up is most of a run, and makes little garbage
    try:
        _dispatch()
    except OSError as error:  # as when the help is sent to a file on a full disk
        if error.errno != errno.ENOSPC:
            raise
        print(f"fleetwatch: cannot write the output: {error.strerror}", file=sys.stderr)
        os._exit(2)  # a normal exit would try the write again


def _dispatch() -> None:
    # Typer and the pydantic that it loads take most of a short run, so these two do without them.
    match sys.argv[1:]:
        case ["--version"]:
            print(f"fleetwatch {__version__}", flush=True)
        case ["inspect", file] if not _is_option(file):
            _inspect(file, as_json=False)
        case ["inspect", "--json", file] | ["inspect", file, "--json"] if not _is_option(file):
            _inspect(file, as_json=True)
        case _:
            _run_with_typer()


def _is_option(argument: str) -> bool:
    return argument.startswith("-") and argument != "-"


def _inspect(file: str, *, as_json: bool) -> None:
    from fleetwatch.cli.inspect_output import inspect_and_exit

    inspect_and_exit(file, (), as_json=as_json)


def _run_with_typer() -> None:
    from fleetwatch.cli import completion
    from fleetwatch.cli.commands import app

    if sys.argv[1:2] == [completion.REQUEST]:
        sys.stdout.writelines(f"{word}\n" for word in completion.candidates(app, sys.argv[2:]))
        return
    # Typer builds the parser of every command that it has, so leave it only the one that is named.
    named = [
        command
        for command in app.registered_commands
        if command.callback and [command.name or command.callback.__name__] == sys.argv[1:2]
    ]
    if named:
        app.registered_commands, app.registered_groups = named, []
    app(prog_name="fleetwatch")
