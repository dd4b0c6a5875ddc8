import asyncio
import gc
import os

from fleetwatch.guest import nvidia
from fleetwatch.model.health import ProbeResult
from tests.ssh.reports import codes, worked
from tests.support.sshd import free_port, make_key
from tests.support.waiting import until


async def test_a_probe_takes_one_connection_and_one_command(probe, sshd):
    report = await probe(gpus=0)
    assert report.boot_id == (sshd.folder / "proc/sys/kernel/random/boot_id").read_text().strip()
    assert worked(report)
    assert (sshd.connections, sshd.log.count("Starting session")) == (1, 1)


async def test_every_capture_reads_the_same_through_the_real_script(probe, sshd, captures):
    files = sorted((captures / "gpu" / "smi-xml").glob("*.xml"))
    gpus = 0
    for file in files:
        sshd.set_smi(file.read_bytes())
        report = await probe(gpus=None)
        direct = nvidia.read(file.read_text(), 0, ProbeResult())
        assert (report.gpus, report.symptoms) == (direct.gpus, direct.symptoms), file.name
        gpus += len(report.gpus or ())
    assert gpus > len(files)


async def test_the_status_of_nvidia_smi_comes_through_with_invalid_utf8(probe, sshd):
    sshd.set_smi(b"no \xff\xfe driver", status=9)
    (symptom,) = (await probe(gpus=1)).symptoms
    assert "status 9: no \ufffd\ufffd driver" in symptom.message


async def test_login_chatter_is_ignored(probe, sshd):
    sshd.on_login(r"echo warning >&2; printf 'Welcome \377\nexit 1\nno newline'")
    assert worked(await probe())


async def test_a_login_that_runs_nothing_is_quoted(probe, sshd):
    sshd.on_login("echo Please login as ubuntu; exit")
    report = await probe()
    assert codes(report) == ["probe.incomplete"]
    assert "Please login as ubuntu" in report.symptoms[0].message


async def test_a_probe_returns_while_nvidia_smi_still_runs(probe, sshd):
    sshd.set_smi(hang=True)
    report = await probe(gpus=1, probe_timeout="6s")
    assert codes(report) == ["smi.timeout"]
    assert report.boot_id


async def test_a_hung_command_is_abandoned(probe, sshd):
    sshd.on_login(sshd.hang)
    report = await probe(probe_timeout="300ms")
    assert report.answered
    assert codes(report) == ["probe.timeout"]


async def test_endless_output_is_cut_off_before_the_time_limit(probe, sshd):
    sshd.on_login("exec yes")
    assert codes(await probe()) == ["probe.incomplete"]


async def test_a_closed_port_is_no_answer(probe):
    report = await probe(port=free_port())
    assert not report.answered
    assert codes(report) == ["ssh.unreachable"]
    assert "connection refused" in report.symptoms[0].message


async def test_a_listener_that_never_speaks_is_no_answer(probe, listener):
    report = await probe(port=listener.getsockname()[1], connect_timeout="200ms")
    assert not report.answered
    assert codes(report) == ["ssh.unreachable"]
    assert "no answer" in report.symptoms[0].message


async def test_a_listener_that_always_hangs_up_is_given_up_on(probe):
    async with await asyncio.start_server(lambda _, out: out.close(), "127.0.0.1", 0) as server:
        report = await probe(port=server.sockets[0].getsockname()[1], connect_timeout="1s")
    assert not report.answered
    assert codes(report) == ["ssh.unreachable"]


async def test_forty_hosts_behind_one_default_sshd_are_all_probed(probe, sshd):
    hosts = (sshd.addresses * 3)[:40]
    reports = await asyncio.gather(*(probe(host, f"m{n}") for n, host in enumerate(hosts)))
    assert [report.symptoms for report in reports] == [()] * 40


async def test_no_outcome_leaks_a_file_descriptor(probe, sshd, agent, listener, tmp_path):
    def open_files():
        return len(os.listdir("/proc/self/fd"))

    stranger = make_key(tmp_path / "stranger")
    gc.collect()
    before = open_files()
    await probe()
    await probe(key=None)
    await probe(key=None, user="no-such-user")
    await probe(key=stranger)
    await probe(port=free_port())
    await probe(port=listener.getsockname()[1], connect_timeout="100ms")
    sshd.on_login(f'touch "$HOME/began"; {sshd.hang}')
    cancelled = asyncio.create_task(probe())
    await until((sshd.folder / "began").exists)
    cancelled.cancel()
    await probe(probe_timeout="100ms")
    await until(lambda: open_files() <= before, within=5)
