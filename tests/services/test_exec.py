"""How `exec` reads what it is to run."""

import pytest

from fleetwatch.services.exec import ExecRequest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
def test_a_script_is_read_however_it_was_saved(tmp_path, encoding, newline):
    text = "#!/bin/sh\necho café\n"
    (tmp_path / "script").write_text(text, encoding, newline=newline)
    assert ExecRequest.read([], tmp_path / "script", copies=False).script == text
