from enum import IntEnum


class ExitCode(IntEnum):
    OK = 0
    ATTENTION = 1
    USAGE = 2
    UNREACHABLE = 3
    BUSY = 4
