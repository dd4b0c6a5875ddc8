"""When output is coloured."""

import asyncio
import os
import pty
import sys
from contextlib import suppress


async def test_only_a_terminal_gets_colour_and_no_color_ends_that(lab, fleetwatch, monkeypatch):
    await lab.add("a10", bad=True)
    fleetwatch.configure(lab.config(mode="observe"))
    monkeypatch.setenv("TERM", "xterm-256color")
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    async def in_a_terminal(*arguments):
        ours, theirs = pty.openpty()
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "fleetwatch", *arguments),
            cwd=fleetwatch.folder,
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        )
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # Linux's way to say that the other end has closed
            while chunk := await asyncio.to_thread(os.read, ours, 4096):
                shown += chunk
        os.close(ours)
        await process.wait()
        return shown.decode()

    assert "\x1b[32m" in await in_a_terminal("doctor")
    word_by_command = {
        ("sweep",): "move",
        ("doctor",): "warn",
        ("status",): "a10",
        ("-h",): "doctor",
    }
    for arguments, word in word_by_command.items():
        piped = await fleetwatch(*arguments)
        assert word in piped.out
        assert "\x1b" not in piped.out + piped.err
    monkeypatch.setenv("NO_COLOR", "1")
    for arguments, word in word_by_command.items():
        shown = await in_a_terminal(*arguments)
        assert word in shown
        assert "\x1b" not in shown, arguments
