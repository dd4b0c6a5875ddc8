import pytest

from fleetwatch.util.text import decode

MARKED = ["utf-8-sig", "utf-16", "utf-32"]
UNMARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", MARKED + UNMARKED)
@pytest.mark.parametrize("text", ["", "a", "n1\n", "q7X_-9zKp0~Lw{3R", "# Zoë\u2019s 训练\r\nn1"])
def test_text_reads_the_same_however_it_was_saved(text, encoding):
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        pytest.param("\ufeffn1".encode("utf-16-be"), "n1", id="big-endian mark"),
        pytest.param("n1 # Zoë".encode("cp1252"), "n1 # Zo\ufffd", id="windows-1252"),
        pytest.param("é ".encode() + b"\xff\x81", "é \ufffd\ufffd", id="stray bytes"),
        pytest.param("é ".encode("utf-8-sig") + b"\xff", "é \ufffd", id="a mark and a stray byte"),
        pytest.param("n12".encode("utf-16")[:-1], "n1\ufffd", id="cut short"),
    ],
)
def test_what_is_damaged_costs_only_itself(raw, text):
    assert decode(raw) == text


def test_damage_can_be_refused():
    with pytest.raises(UnicodeDecodeError):
        decode("Zoë".encode("cp1252"), "strict")
