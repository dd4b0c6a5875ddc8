"""A standard stream that is closed or full gives no traceback."""

import subprocess
import sys

import pytest

CONFIG = '[[fleet]]\nname = "rack"\ncloud = "static"\nhosts = ["127.0.0.1:9"]\n'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "code", "said"),
    [
        ("sweep >&-; fleetwatch events >&- 2>&-", 0, ""),
        ("inspect - <&-", 2, "standard input is closed"),
        ("check --hostfile - <&-", 2, "names no host"),
        ("--help >/dev/full", 2, "cannot write the output: No space left on device"),
    ],
)
def test_a_stream_that_cannot_be_used(tmp_path, command, code, said):
    (tmp_path / "fleetwatch.toml").write_text(CONFIG)
    script = f'fleetwatch() {{ "$0" -m fleetwatch "$@"; }}; fleetwatch {command}'
    result = subprocess.run(
        ["sh", "-c", script, sys.executable], cwd=tmp_path, capture_output=True, text=True
    )
    assert "Traceback" not in result.stderr
    assert said in result.stderr
    assert result.returncode == code
