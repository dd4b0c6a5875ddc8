"""The files that come with fleetwatch: units, recipes, cloud policies and the manual."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel has them in `share`, under the same names as at the top of a checkout.
_FOLDER = _PACKAGE / "share" if (_PACKAGE / "share").is_dir() else _PACKAGE.parent


def shipped(name: str) -> Path:
    """Where a file such as `docs/azure-role.json` is in this installation."""
    return _FOLDER / name
