"""No secret is printed or stored."""

import os
from pathlib import Path


async def test_no_credential_reaches_any_output_or_file(lab, fleetwatch):
    await lab.add("a", "azure", bad=True)
    await lab.add("e", "ec2", bad=True)
    secrets = [os.environ[name] for name in ("AZURE_CLIENT_SECRET", "AWS_SECRET_ACCESS_KEY")]
    webhook = "https://me:hush-1@hooks.invalid/T0/hush-2?sig=hush-3"
    lab.fail("deallocate", status=409, code="Conflict", message=f"You sent {secrets[0]}.")
    hooks = {
        "drain": f"echo posting to {webhook}; echo DB_PASSWORD=hush-4",
        "on_event": 'echo "$AZURE_CLIENT_SECRET $AWS_SECRET_ACCESS_KEY"; exit 1',
        "ready": f"cat {lab.ssh_key}",
    }
    queue = f'[fleet.queue]\ncounts = "failed"\nurl = "{lab.ec2_url}/hush-5?token=hush-6"\n'
    fleetwatch.configure(lab.config(**hooks) + queue)
    result = await fleetwatch("sweep", "--json")

    outputs = {
        event["hook"]: event["evidence"]["output"] for event in fleetwatch.events if "hook" in event
    }
    assert outputs == {
        "drain": "posting to https://***@hooks.invalid/*** DB_PASSWORD=***",
        "on_event": "*** ***",
        "ready": "***",
    }
    assert "its queue cannot be read" in result.out + result.err
    files = list(fleetwatch.state.iterdir())
    everything = (result.out + result.err).encode() + b"".join(map(Path.read_bytes, files))
    key = lab.ssh_key.read_text().splitlines()[3]
    assert [secret for secret in (*secrets, key, "hush-") if secret.encode() in everything] == []
    assert fleetwatch.state.stat().st_mode & 0o077 == 0
