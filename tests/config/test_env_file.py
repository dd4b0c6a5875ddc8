import os
import subprocess

import pytest

from fleetwatch.config import env_file


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("A='x y'", "x y"),
        ('A="x \\" \\$ \\n"', 'x " $ \\n'),
        ("  A = x y  \r\n", "x y"),
        ("\ufeffA=x", "x"),
        ("A='x\nB=y'", "x\nB=y"),
        ("A=x\\\ny", "xy"),
        ("# B=1\n;C=2\nA=\n", ""),
        ("A=1\nA=2", "2"),
    ],
)
def test_it_is_read_as_systemd_reads_it(text, value, tmp_path):
    (tmp_path / "env").write_text(text, encoding="utf-8")
    assert env_file.read(tmp_path / "env") == {"A": value}


@pytest.mark.parametrize("value", ["", "a b", "it's $HOME `id` \\ \"", "two\nlines", "#~;"])
def test_a_shell_and_fleetwatch_read_what_was_written(value, tmp_path):
    file = tmp_path / "env"
    file.write_text(env_file.render({"A": value}))
    assert env_file.read(file) == {"A": value}
    assert subprocess.check_output(["sh", "-c", '. "$0"; printf %s "$A"', file], text=True) == value


def test_only_a_services_config_brings_variables_and_the_shells_own_win(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"A": "shell"})
    folder = tmp_path / "fleetwatch"
    folder.mkdir()
    (folder / "env").write_text("A=file\nB=file\n")
    env_file.apply(folder / "fleetwatch.toml")
    assert os.environ == {"A": "shell"}
    env_file.apply(folder / "config.toml")
    assert os.environ == {"A": "shell", "B": "file"}
