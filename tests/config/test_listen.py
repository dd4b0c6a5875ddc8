import pytest

from fleetwatch.config.source import ConfigError
from fleetwatch.config.web import parse_listen, token_for

TOKEN = "0123456789abcdef0123"


def test_a_port_alone_is_on_loopback_and_nonsense_is_refused():
    for typed in (9713, "9713", ":9713", " LocalHost:9713 ", "127.0.0.1:9713"):
        assert str(parse_listen(typed)) == "127.0.0.1:9713"
    assert str(parse_listen("[::1]:80")) == "[::1]:80"
    for typed in (
        True,
        "",
        "localhost",
        "127.0.0.1",
        "::1:80",
        "1.2.3:80",
        "a:65536",
        "a..b:1",
        -1,
    ):
        with pytest.raises(ValueError, match="host:port"):
            parse_listen(typed)


def test_any_address_but_loopback_needs_a_good_token(tmp_path, monkeypatch):
    monkeypatch.delenv("FLEETWATCH_TOKEN", raising=False)
    assert token_for("127.0.0.2:1", None) is token_for("[::1]:1", None) is None
    for listen in ("0.0.0.0:1", "[::]:1", "localhost.example.com:1"):
        with pytest.raises(ConfigError, match="needs a token"):
            token_for(listen, None)
    monkeypatch.setenv("FLEETWATCH_TOKEN", f"{TOKEN}-env")
    assert token_for("0.0.0.0:1", None) == f"{TOKEN}-env"

    file = tmp_path / "token"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        file.write_bytes(f"{TOKEN}\r\n".encode(encoding))
        assert token_for("0.0.0.0:1", file) == TOKEN
    for text in ("", "hunter2", f"hunter2 {TOKEN}", f"hunter2\n{TOKEN}"):
        file.write_text(text)
        with pytest.raises(ConfigError, match="16 to 1,024") as refusal:
            token_for("127.0.0.1:1", file)
        assert "hunter2" not in str(refusal.value)
