import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetwatch import user_commands
from fleetwatch.config.settings import QueueSettings

NAMES = st.text("az019._-", min_size=1, max_size=12)
LINES = [
    "{} {}",
    "{}\t{}",
    "{},{}",
    '"{}","{}"',
    "{}|{}",
    " {} | {} ",
    "{}: {}",
    "{}={}",
    "{};{}\r",
]


@given(
    st.dictionaries(NAMES, st.integers(0, 10**12), min_size=1, max_size=5),
    st.sampled_from(LINES),
    st.sampled_from(["", "\ufeff", "worker,count\n"]),
)
def test_every_format_gives_the_same_counts(table, line, heading):
    assert (
        user_commands.parse_counts(heading + "\n".join(line.format(*row) for row in table.items()))
        == table
    )
    assert user_commands.parse_counts(json.dumps(table)) == table
    assert user_commands.parse_counts(json.dumps({"a": {"b": table}}), "a.b") == table


def test_an_empty_answer_is_no_counts_and_repeats_add_up():
    assert user_commands.parse_counts("\n") == user_commands.parse_counts("{}") == {}
    assert user_commands.parse_counts("a 1\n\na 2.5") == {"a": 3.5}


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("echo a 1; echo b many", '"b many" is not a worker and a count'),
        ("echo a -1", "not a worker"),
        ("""echo '{"a": 1'""", "not valid JSON"),
        ("""echo '{"a": NaN}'""", "not like"),
        ("""echo '{"a": true}'""", "not like"),
        ("echo a 1; echo refused >&2; exit 2", "exited 2: refused"),
        ("yes a 1 | head -c 5000000", "too long"),
        ("printf '%070d%s' 0 $QUEUE_TOKEN", '0***"'),
        ("printf '%s %0290d' $QUEUE_TOKEN 0 >&2; exit 1", "exited 1: *** 0"),
    ],
)
async def test_a_bad_answer_is_explained(command, says, monkeypatch):
    monkeypatch.setenv("QUEUE_TOKEN", "hush-hush-hush-hush")
    assert says in await user_commands.read_counts(QueueSettings(command=command, counts="failed"))


async def test_a_command_that_hangs_is_given_up_on():
    queue = QueueSettings(command="echo a 1; sleep 170", counts="failed", timeout="1s")
    assert await user_commands.read_counts(queue) == "no answer in 1 s"
