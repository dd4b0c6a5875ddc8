"""`fleetwatch inspect`."""

from typing import Annotated

import typer

from fleetwatch.cli.options import AsJson


def inspect(
    file: Annotated[str, typer.Argument(metavar="FILE", help="- is standard input.")],
    columns: Annotated[
        str,
        typer.Option(
            metavar="A,B",
            help="The fields of a CSV with no header, as given to --query-gpu.",
            show_default=False,
        ),
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Judge a saved nvidia-smi output, kernel log or job log.

    Exits 0 if it is healthy or only warns, 1 if not, and 2 if it cannot be read as text.

    Example: nvidia-smi -q -x | fleetwatch inspect -
    """
    from fleetwatch.cli.inspect_output import inspect_and_exit

    inspect_and_exit(file, columns.split(",") if columns else (), as_json=as_json)
