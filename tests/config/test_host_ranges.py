"""Ranges of hosts, and files of them."""

import pytest

from fleetwatch.config.hosts import expand_hosts, read_host_file


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("gpu[08-10]", "gpu08 gpu09 gpu10"),
        ("n[9-10,7]-ib, a,a,", "n9-ib n10-ib n7-ib a"),
        ("me@r[1-2]n[0-1]:22", "me@r1n0:22 me@r1n1:22 me@r2n0:22 me@r2n1:22"),
        ("me@[fe80::1]:22,::1,[::1]:[22-23]", "me@[fe80::1]:22 ::1 [::1]:22 [::1]:23"),
    ],
)
def test_expansion(text, hosts):
    assert expand_hosts(text) == hosts.split()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("n[3-1]", "backwards"),
        ("n[1-016]", "unevenly"),
        ("r[1-999]n[1-999]", "more than"),
        ("n1,2", "bare number"),
        ("-oProxyCommand=x", "not a host"),
        (" ,", "no host"),
        *((text, "no range") for text in ("n[]", "n[a-c]", "n[1-3", "n[01:16]", "[01:16]")),
    ],
)
def test_a_bad_range_is_explained(text, words):
    with pytest.raises(ValueError, match=words):
        expand_hosts(text)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_a_host_file_reads_the_same_however_it_was_saved(encoding):
    text = "# Zoë's\r\n\r\n a\tslots=8 max-slots = 8\r\nn[1-2], b # spare\ra"
    assert read_host_file(text.encode(encoding)) == ["a", "n1", "n2", "b"]


def test_a_title_in_a_host_file_is_not_dialled():
    with pytest.raises(ValueError, match='line 2: "Our hosts" is several words'):
        read_host_file(b"\nOur hosts\na\n")
