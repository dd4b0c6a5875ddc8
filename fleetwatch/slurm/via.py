"""A fleet's Slurm client, which runs its commands over SSH if the fleet has a `via` host."""

from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import parse_host
from fleetwatch.slurm.client import SlurmClient, SlurmError, run_here
from fleetwatch.ssh.client import SshClient
from fleetwatch.ssh.errors import SshError


def connect(fleet: Fleet, ssh: SshClient) -> SlurmClient:
    assert fleet.slurm
    via = fleet.slurm.via
    if via is None:
        return SlurmClient(run_here, fleet.hook_timeout)

    async def run_there(script: str, timeout: float) -> str | None:
        settings = fleet.ssh.model_copy(update={"probe_timeout": timeout})
        try:
            output = await ssh.run(f"slurm {via}", parse_host(via), settings, script)
        except SshError as error:
            raise SlurmError(f"{via} cannot be used: {error}") from None
        return None if output.timed_out else output.text

    return SlurmClient(run_there, fleet.hook_timeout)
