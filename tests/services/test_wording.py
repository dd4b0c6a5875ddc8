import pytest

from fleetwatch.services.wording import printable_line, split_hint


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("a\tb", "a\tb"),
        ("10%\r50%\r100%\r", "100%"),
        ("\x1b]0;title\x07\u202e", "?]0;title??"),
    ],
)
def test_a_line_is_left_with_nothing_for_a_terminal_to_obey(line, shown):
    assert printable_line(line) == shown


@pytest.mark.parametrize(
    ("message", "cause", "hint"),
    [
        ("it is off; start it", "it is off", "start it"),
        ("it said a; b; try again", "it said a; b", "try again"),
        ("it is off", "it is off", "the fallback"),
    ],
)
def test_a_hint_follows_the_last_semicolon(message, cause, hint):
    assert split_hint(message, "the fallback") == (cause, hint)


def test_in_sentences_the_hint_is_all_but_the_first():
    message = "it is damaged. Nothing was deleted. Restore it."
    assert split_hint(message, in_sentences=True) == (
        "it is damaged",
        "Nothing was deleted. Restore it.",
    )
