"""`init`, against the lab."""

import asyncio
import os
import pty
import sys
import tomllib

from fleetwatch.clouds import load_config
from tests.cli.helpers import HOSTILE
from tests.support.waiting import until

UBUNTU_IMAGE = "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 22.04) 20260101"


def azure(lab):
    return ["--cloud", "azure", "--endpoint-url", lab.azure_url, "--ca-file", lab.ca_file]


def ssh(lab):
    return ["--key", lab.ssh_key, "--port", lab.ssh_port]


def fleets(text):
    return {fleet["name"]: fleet for fleet in tomllib.loads(text)["fleet"]}


async def test_from_an_azure_login_to_a_watched_fleet(lab, fleetwatch):
    await lab.add("a10-1")
    await lab.add("a10-2", running=False)
    await lab.add_scale_set("render", 2)
    await lab.add_scale_set("render_big", 1)
    await lab.add("db", spot=False, gpus=0, resource_group="data-rg", tags={"is": "db"})
    await lab.add("far", subscription="1ab00000-0000-4000-8000-0000000000ff", resource_group="far")

    made = await fleetwatch("init", *azure(lab), *ssh(lab))
    assert made.code == 0, made.err
    assert "tiles-rg (2 machines: 2 spot, 2 GPU, 1 running)" in made.err
    assert "data-rg (1 machine: 0 spot, 0 GPU, 1 running)" in made.err
    assert "  fleetwatch doctor  #" in made.out
    config = load_config(fleetwatch.config)
    assert {(fleet.mode, fleet.ssh.user, fleet.ssh.address) for fleet in config.fleet} == {
        ("observe", lab.ssh_user, "private")
    }

    swept = await fleetwatch("sweep", "--json")
    assert {
        name: (machine["fleet"], machine["verdict"]) for name, machine in swept.machines.items()
    } == {
        "a10-1": ("tiles-rg", "healthy"),
        "a10-2": ("tiles-rg", None),
        "render_0": ("render", "healthy"),
        "render_1": ("render", "healthy"),
        "render_big_0": ("render_big", "healthy"),
        "far": ("far", "healthy"),
    }
    assert not lab.actions


async def test_groups_a_tag_and_a_subscription_narrow_what_azure_offers(lab, fleetwatch):
    await lab.add("a10-1")
    await lab.add("db", spot=False, gpus=0, resource_group="data-rg", tags={"is": "db"})
    await lab.add("far", subscription="1ab00000-0000-4000-8000-0000000000ff", resource_group="far")
    groups = ["--resource-group", "DATA-rg", "--resource-group", "far"]
    one = await fleetwatch("init", *azure(lab), *groups, "--tag", "is=db", "-o", "-")
    [tagged] = fleets(one.out).values()
    assert one.code == 0, one.out + one.err
    assert tagged["resource_group"] == ["data-rg"]
    assert tagged["tags"] == {"is": "db"}
    unseen = await fleetwatch("init", *azure(lab), "--subscription", "lab 3", "-o", "-")
    assert unseen.code == 2, unseen.out + unseen.err
    assert unseen.out == ""
    assert "cannot see the subscription lab 3; did you mean" in unseen.err


async def test_ec2_by_group_tag_and_name_in_the_profiles_region(lab, fleetwatch, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", lab.region)
    lab.ec2.image = UBUNTU_IMAGE
    for number in (1, 2):
        await lab.add(f"t{number}", "ec2", tags={"role": "gpu", "env": "prod"})
        await lab.add(f"scaled{number}", "ec2", auto_scaling=True)
        await lab.add(f"loose-{number}", "ec2")
    await lab.add("db", "ec2", spot=False, gpus=0, tags={"env": "prod"})
    await lab.add("away", "ec2", region="eu-west-2")

    made = await fleetwatch("init", "--cloud", "ec2", "--pick", "all", "-o", "new/aws.toml")
    assert made.code == 0, made.err
    assert "fleetwatch sweep --config new/aws.toml" in made.out
    config = load_config(fleetwatch.folder / "new/aws.toml")
    assert {fleet.name: (fleet.tags, fleet.names) for fleet in config.fleet} == {
        "gpu": ({"role": "gpu"}, ()),
        "lab-group": ({"aws:autoscaling:groupName": "lab-group"}, ()),
        "loose": ({}, ("loose-*",)),
        "db": ({}, ("db",)),
    }
    assert config.ssh.user == "ubuntu"


async def test_another_region_is_read_without_the_right_to_see_images(lab, fleetwatch, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", lab.region)
    lab.ec2.image = UBUNTU_IMAGE
    await lab.add("near", "ec2")
    await lab.add("away", "ec2", region="eu-west-2")
    lab.ec2.denied.add("ec2:DescribeInstanceImageMetadata")
    away = await fleetwatch("init", "--region", "eu-west-2", "-o", "-")
    assert list(fleets(away.out)) == ["away"]
    assert "user" not in tomllib.loads(away.out)["ssh"]


async def test_an_account_that_cannot_be_listed_exits_3(lab, fleetwatch, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", lab.region)
    await lab.add("a", "ec2")
    lab.ec2.denied.add("ec2:DescribeInstances")
    denied = await fleetwatch("init", "--cloud", "ec2")
    assert denied.code == 3, denied.out + denied.err
    assert not fleetwatch.config.exists()
    assert "allow ec2:DescribeInstances" in denied.err


async def test_it_asks_in_a_terminal_and_spares_a_file_made_meanwhile(lab, fleetwatch):
    await lab.add("a10-1")
    await lab.add("db", spot=False, gpus=0, resource_group="data-rg")

    async def converse(*exchanges):
        ours, theirs = pty.openpty()
        shown = bytearray()
        loop = asyncio.get_running_loop()
        loop.add_reader(ours, lambda: shown.extend(os.read(ours, 4096)))
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "fleetwatch", "init", *map(str, azure(lab))),
            cwd=fleetwatch.folder,
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        )
        try:
            for prompt, answer in exchanges:
                await until(lambda prompt=prompt: prompt.encode() in shown, within=60)
                shown.clear()
                os.write(ours, f"{answer() if callable(answer) else answer}\n".encode())
            return await process.wait()
        finally:
            if process.returncode is None:
                process.kill()
            loop.remove_reader(ours)
            os.close(ours)
            os.close(theirs)

    code = await converse(
        ("Watch which? [1]", "7"),
        ("7 is not among the proposals", "2"),
        ("SSH user [lab]", "me"),
        ("SSH key [", "nowhere"),
        ("cannot be read", lab.ssh_key),
    )
    [fleet] = load_config(fleetwatch.config).fleet
    assert (code, fleet.name, fleet.ssh.user, fleet.ssh.key) == (0, "data-rg", "me", lab.ssh_key)

    def meanwhile():
        fleetwatch.configure("mine")
        return ""

    fleetwatch.config.unlink()
    code = await converse(("Watch which?", ""), ("SSH user", ""), ("SSH key", meanwhile))
    assert (code, fleetwatch.config.read_text()) == (2, "mine")


async def test_bad_usage_writes_no_file(fleetwatch):
    for arguments, words in (
        ([], "no sign of a cloud login"),
        (["--host", "gpu[3-1]"], "--host gpu[3-1] has a range that runs backwards"),
        (["--cloud", "azure", "--region", "us-east-1"], "--region does not apply to azure"),
        (["--host", "a", "--port", "0"], "--port 0 should be greater"),
    ):
        refused = await fleetwatch("init", *arguments)
        assert refused.code == 2, refused.out + refused.err
        assert not fleetwatch.config.exists()
        assert words in refused.err


async def test_static_hosts_are_written_and_a_user_name_stays_text(fleetwatch):
    assert (await fleetwatch("init", "--host", "gpu[1-2]", "--user", HOSTILE)).code == 0
    [fleet] = load_config(fleetwatch.config).fleet
    assert (fleet.hosts, fleet.ssh.user, fleet.mode) == (("gpu1", "gpu2"), HOSTILE, "observe")
