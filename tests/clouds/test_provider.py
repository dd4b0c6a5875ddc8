"""A cloud is one provider, and the layers above know no cloud by name."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from fleetwatch import clouds
from fleetwatch.lab.playground import take_orders

SOURCE = Path(clouds.__file__).parents[1]
CLOUD_WORDS = {*clouds.providers(), "aws", "boto3", "botocore"}
LAB_COMMANDS = ("cli/lab.py", "cli/demo.py", "cli/demo")  # they choose among the lab's clouds


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leave tiny_cloud.py on the path as pip would, for the commands that the test then runs."""

    def install(provider="TINY"):
        packages = tmp_path / "packages"
        metadata = packages / "tiny_cloud-1.dist-info"
        metadata.mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("tiny_cloud.py"), packages)
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: tiny-cloud\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(
            f"[fleetwatch.providers]\ntiny = tiny_cloud:{provider}\n"
        )
        monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)

    return install


@pytest.fixture
async def site(lab, fleetwatch, install):
    """Two machines in the tiny cloud, one on a bad GPU, and the config that `init` writes."""
    install()
    await lab.add("good")
    await lab.add("bad", bad=True)
    async with take_orders(lab):
        login = ["--user", lab.ssh_user, "--key", lab.ssh_key, "--port", lab.ssh_port]
        result = await fleetwatch("init", "--site", lab.folder, *login)
        assert result.code == 0, result.err
        yield result


async def test_init_writes_a_fleet_of_a_new_provider(lab, fleetwatch, site):
    assert "workers (2 machines: 0 spot, 2 GPU, 2 running)" in site.err
    assert tomllib.loads(fleetwatch.config.read_text())["fleet"] == [
        {"name": "workers", "cloud": "tiny", "site": str(lab.folder), "mode": "observe"}
    ]


@pytest.mark.parametrize(
    ("provider", "says"),
    [("ABSENT", "has no attribute"), ("IMPOSTOR", 'already a cloud named "ec2"')],
)
async def test_a_faulty_provider_is_left_out_and_stops_no_other_fleet(
    lab, fleetwatch, install, tmp_path, provider, says
):
    install(provider)
    with (tmp_path / "packages/tiny_cloud.py").open("a") as module:
        module.write('IMPOSTOR = type(TINY)()\nIMPOSTOR.name = "ec2"\n')
    await lab.add("a", "ec2")
    fleetwatch.configure(lab.config())
    result = await fleetwatch("sweep")
    assert result.code == 0, result.err
    assert says in result.err


async def test_doctor_logs_in_and_says_what_a_new_provider_cannot_check(fleetwatch, site):
    result = await fleetwatch("doctor", "--for-repair", "--json")
    checks = {
        check["check"]: (check["status"], check["message"]) for check in result.json["checks"]
    }
    assert result.code == 0, result.out
    assert checks["credentials"] == ("ok", "accepted")  # though the lab has set other clouds' keys
    assert checks["ssh"] == ("ok", "logged in to 2 of 2 machines")
    assert checks["rights"] == (
        "unchecked",
        "any permission; fleetwatch cannot test permissions on Tiny",
    )
    assert checks["a move"] == ("unchecked", "fleetwatch does not know what a move wipes on Tiny")


async def test_a_machine_of_a_new_provider_is_moved_off_a_bad_gpu(lab, fleetwatch, site):
    fleetwatch.configure(fleetwatch.config.read_text().replace('= "observe"', '= "repair"'))
    result = await fleetwatch("sweep", "--json")
    calls = [
        (event["cloud"], event["machine"], event["action"])
        for event in fleetwatch.events
        if event["event"] == "action.started"
    ]
    assert calls == [("tiny", "bad", "stop"), ("tiny", "bad", "start")]
    assert result.machines["bad"]["verdict"] == "healthy"
    assert not lab.vms["bad"].host.bad
    assert result.code == 0


async def test_help_lists_a_new_provider_and_its_options(fleetwatch, install):
    install()
    words = " ".join((await fleetwatch("init", "--help")).out.split())
    assert "azure|ec2|azure-batch|tiny|static" in words
    assert "--site FOLDER A Tiny site." in words


async def test_init_says_so_when_a_provider_has_no_discovery(fleetwatch, install):
    install("WITHOUT_DISCOVERY")
    result = await fleetwatch("init", "--cloud", "tiny")
    assert 'init cannot look at tiny; write a [[fleet]] with cloud = "tiny"' in result.err
    assert result.code == 2


async def test_a_provider_that_cannot_launch_refuses_the_keys_for_it(fleetwatch, install):
    install()
    fleetwatch.configure('[[fleet]]\nname = "a"\ncloud = "tiny"\nsite = "x"\nlaunch_template = "t"')
    result = await fleetwatch("sweep")
    assert 'does not belong here; put it in a [[fleet]] with cloud = "ec2"' in result.err
    assert result.code == 2


def test_the_registry_loads_no_sdk():
    script = "import sys; from fleetwatch import clouds; clouds.providers(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "fleetwatch.clouds.ec2.provider" in loaded
    assert {"aiohttp", "asyncio", "asyncssh", "azure", "boto3", "botocore"} & set(loaded) == set()


def clouds_named_in(code):
    """In imports, names, and strings that could be compared with a `cloud`. Prose may name one."""
    found = []
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Constant(str(text)) if text in clouds.providers():
                found.append(text)
            case (
                ast.ImportFrom(module=str(name))
                | ast.alias(name=name)
                | ast.Name(id=name)
                | ast.Attribute(attr=name)
                | ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.ClassDef(name=name)
            ):
                words = {word.lower() for word in re.findall(r"[A-Z]*[a-z\d]+|[A-Z\d]+", name)}
                # Alone, "batch" means only a group.
                if words & CLOUD_WORDS or "clouds.batch" in name or name == "BatchFleet":
                    found.append(name)
    return found


@pytest.mark.parametrize(
    "code",
    [
        'if fleet.cloud == "azure-batch": pass',
        "from fleetwatch.clouds.batch.fleet import JOBS_TAG",
        "isinstance(fleet, Ec2Fleet)",
        "_ON_AZURE = 1",
    ],
)
def test_the_search_for_a_clouds_name_finds_one(code):
    assert clouds_named_in(code)


@pytest.mark.parametrize("layer", ["policy", "engine", "services", "cli"])
def test_no_code_above_the_providers_names_a_cloud(layer):
    files = [
        file
        for file in (SOURCE / layer).rglob("*.py")
        if not any(file.is_relative_to(SOURCE / exempt) for exempt in LAB_COMMANDS)
    ]
    assert files
    named = {str(file): names for file in files if (names := clouds_named_in(file.read_text()))}
    assert named == {}
