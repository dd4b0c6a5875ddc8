import os
import signal

from fleetwatch import shell


async def test_a_command_need_not_read_its_input_or_wait_for_its_child():
    ran = await shell.run("sleep 170 & echo $!", 170, {}, "x" * 1_000_000)
    os.kill(int(ran.out), signal.SIGKILL)
    assert ran.status == 0
