import pytest


def test_work_is_all_time_but_idle_and_stolen(guest):
    guest.write("proc/stat", "cpu  100 20 30 99999 40 5 5 7777 60 0\ncpu0 1 1 1 1 1 1 1 1 1 1\n")
    guest.write("proc/loadavg", "1.25 0.40 0.10 1/200 4242\n")
    result = guest.probe()
    assert (result.cpu_used, result.load) == (2.0, 1.25)


@pytest.mark.parametrize("stat", [None, "", "cpu 1 2\n", "cpu a b c d e f g h\n"])
def test_counters_that_cannot_be_read_are_no_fault(guest, stat):
    if stat is not None:
        guest.write("proc/stat", stat)
    result = guest.probe()
    assert (result.cpu_used, result.symptoms) == (None, ())
