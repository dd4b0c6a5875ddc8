"""`exec`, as a person types it."""

import random
import shutil
import signal
from pathlib import Path

import pytest

from tests.cli.helpers import is_alive
from tests.support.sshd import make_key
from tests.support.waiting import until

NAMES = ("n01", "n02", "n03")


@pytest.fixture
async def homes(lab, fleetwatch):
    for name in NAMES:
        await lab.add(name, "ec2")
    fleetwatch.configure(lab.config("observe"))
    return [lab.sysroot(name) / "home" for name in NAMES]


async def test_output_is_folded_and_every_exception_is_named(lab, fleetwatch, homes):
    await lab.add("n04", "ec2")
    await lab.add("off", "ec2", running=False)
    await lab.add("held", "ec2", tags={"fleetwatch": "hold"})
    await lab.add("silent", "ec2")
    lab.boot_without_ssh("silent")
    await lab.reboot("silent")
    # None can end before all have begun.
    meet = f"cd {fleetwatch.folder}; touch here.{{rank}}; until ls here.{{0..3}}; do sleep .1; done"
    greet = r"printf '\033[1mhi\033]0;x\a\n'; [ {rank} != 2 ] || ! echo no >&2"
    line = f"({meet}) &>/dev/null; {greet}"

    result = await fleetwatch("exec", "train", "--timeout", "1m", "--", line)

    lines = result.out.splitlines()
    assert lines[:5] == [
        "n[01-02,04] (3): exited 0",
        "  hi?]0;x?",
        "n03: exited 1",
        "  hi?]0;x?",
        "! no",
    ]
    assert lines[-1].endswith("Failed on n03. Could not reach silent. Skipped held, off.")
    assert result.code == 1, result.out + result.err
    assert result.err == ""
    assert lab.actions == []
    assert [(event["event"], event["code"]) for event in fleetwatch.events] == [
        ("order.given", "exec")
    ]


async def test_words_and_placeholders_arrive_as_typed(lab, fleetwatch, homes):
    show = 'echo "$@" $FLEETWATCH_RANK; cat {hostfile}'
    words = ("sh", "-c", show, "sh", "{rank}/{size}", "{head}", "${size} {a,b}", "it's; --json")
    result = await fleetwatch("exec", "n[02-03]", "--json", "--", *words)
    first, second = (lab.vms[name].private_address for name in NAMES[1:])
    assert result.code == 0, result.out + result.err
    assert list(result.machines) == ["n02", "n03"]
    assert result.machines["n03"]["stdout"] == (
        f"1/2 {first} ${{size}} {{a,b}} it's; --json 1\n{first}\n{second}\n"
    )


async def test_files_are_copied_first_and_a_script_is_run(fleetwatch, homes):
    kit = fleetwatch.folder / "my kit"
    (kit / "bin").mkdir(parents=True)
    data = random.Random(0).randbytes(6 << 20)
    (kit / "data").write_bytes(data)
    (kit / "bin/tool").write_text('#!/bin/sh\necho "tool $1 $2"\n')
    (kit / "bin/tool").chmod(0o751)
    (kit / "link").symlink_to("data")
    script = (
        "#!/bin/sh -e\r\n# it's from Windows\r\ncat\r\n'to here/my kit/bin/tool' {rank} \"$1\"\r\n"
    )
    (fleetwatch.folder / "set-up").write_bytes(script.encode("utf-8-sig"))
    (homes[2] / "to here").touch()

    flags = ("--copy", "my kit/", "--to", "~/to here", "--script", "set-up", "--json")
    result = await fleetwatch("exec", "train", *flags, "--", "a b")

    assert [machine["stdout"] for machine in result.json["machines"]] == [
        "tool 0 a b\n",
        "tool 1 a b\n",
        "",
    ]
    assert result.code == 1, result.out + result.err
    assert "the copy failed" in result.machines["n03"]["note"]
    copy = homes[1] / "to here/my kit"
    assert (copy / "link").is_symlink()
    assert (copy / "link").read_bytes() == data
    assert (copy / "bin/tool").stat().st_mode & 0o777 == 0o751


@pytest.mark.parametrize("outcome", ["timeout", "interrupted"])
async def test_a_command_that_is_cut_short_really_ends(fleetwatch, homes, outcome):
    line = (
        "echo begun; trap '' TERM; setsid sleep 300 & a=$!; env -i sleep 300 & "
        "echo $$ $a $! {hostfile} > p; mv p pids; wait"
    )
    limit = "3s" if outcome == "timeout" else "5m"
    running = await fleetwatch.start("exec", "train", "--json", "--timeout", limit, "--", line)
    await until(lambda: all((home / "pids").exists() for home in homes), within=60)

    result = await running.end(None if outcome == "timeout" else signal.SIGINT)

    assert result.code == 1
    assert {(machine["outcome"], machine["stdout"]) for machine in result.machines.values()} == {
        (outcome, "begun\n")
    }
    for home in homes:
        *pids, hostfile = (home / "pids").read_text().split()
        assert [pid for pid in pids if is_alive(pid)] == []
        assert not Path(hostfile).parent.exists()


async def test_a_flood_a_daemon_and_a_lost_connection_hold_nothing_up(lab, fleetwatch, homes):
    stay = f"echo $$ >> pids; while [ -e {fleetwatch.config} ]; do sleep .2; done"
    line = (
        "case {rank} in 0) echo first; yes | head -c 5000000; printf 'last\\377';;"
        f" 1) ({stay}) & ;; 2) echo {{hostfile}} > hostfile; {stay};; esac"
    )
    running = await fleetwatch.start("exec", "train", "--json", "--", line)
    try:
        await until((homes[2] / "pids").exists, within=60)
        await lab.reboot("n03")
        # A real reboot would empty /tmp.
        shutil.rmtree(Path((homes[2] / "hostfile").read_text().strip()).parent)
        flood, daemon, lost = (await running.end()).json["machines"]
    finally:
        fleetwatch.config.unlink()

    text = flood["stdout"]
    assert text[:6] == "first\n"
    assert text[-5:] == "last\ufffd"
    assert flood["truncated"] is True
    assert "[4,872,011 bytes left out]" in text
    assert (daemon["outcome"], lost["outcome"], lost["exit_code"]) == ("ok", "lost", None)
    assert len((homes[2] / "pids").read_text().split()) == 1


async def test_openssh_runs_it_unless_the_host_key_has_changed(sshd, fleetwatch):
    fleetwatch.configure(sshd.config())
    (fleetwatch.folder / "note").write_text("hello\n")
    flags = ("--copy", "note", "--to", sshd.folder / "in", "--timeout", "3s")
    line = f"cd {sshd.folder}; echo $$ >> runs; cat in/note; sleep 300"
    result = await fleetwatch("exec", "rack", *flags, "--", line)
    assert result.out.splitlines()[1] == "  hello"
    assert "ran out of time, and was ended" in result.out

    make_key(sshd.host_keys[0])
    sshd.restart()
    result = await fleetwatch("exec", "rack", "--", line)
    assert result.code == 1, result.out + result.err
    assert "host key has changed" in result.out
    (pid,) = (sshd.folder / "runs").read_text().split()
    assert not is_alive(pid)


async def test_nothing_runs_on_bad_input(fleetwatch, homes):
    for flags, words in (
        (["train", "touch", "ran"], "put the command after --"),
        (["train", "n04", "--", "touch ran"], "no machine or fleet is named n04"),
        (["train", "--copy", "missing", "--", "touch ran"], "missing: No such file"),
    ):
        result = await fleetwatch("exec", *flags)
        assert result.code == 2, result.out + result.err
        assert words in result.err
    assert not any((home / "ran").exists() for home in homes)


async def test_nothing_runs_if_the_listing_fails(lab, fleetwatch, homes):
    lab.fail("DescribeInstances", status=403, code="UnauthorizedOperation", times=None)
    result = await fleetwatch("exec", "train", "--json", "--", "touch ran")
    assert result.code == 3, result.out + result.err
    assert result.json["machines"] == []
    assert not any((home / "ran").exists() for home in homes)


async def test_nothing_is_run_on_or_copied_to_another_machine(lab, fleetwatch, homes):
    tag = lab.sysroot("n02") / "sys/class/dmi/id/board_asset_tag"
    tag.write_text(f"{lab.vms['n03'].id}\n")
    (parcel := fleetwatch.folder / "parcel").write_text("")
    result = await fleetwatch("exec", "n[01-02]", "--copy", str(parcel), "--", "touch ran")
    assert result.code == 1
    assert f"another machine, {lab.vms['n03'].id}, answers" in result.out
    assert {"parcel", "ran"} <= {path.name for path in homes[0].iterdir()}
    assert not {"parcel", "ran"} & {path.name for path in homes[1].iterdir()}
