"""Run Slurm's commands, here or on the fleet's `via` host."""

import re
import secrets
import shlex
from collections.abc import Awaitable, Callable, Sequence

from fleetwatch import shell
from fleetwatch.model.slurm import SlurmJob, SlurmNode
from fleetwatch.slurm.parse import parse_jobs, parse_nodes
from fleetwatch.util.redaction import redact
from fleetwatch.util.text import duration, plain

# Runs a script within a time limit. Returns what it printed, or None if it ran out of time.
ScriptRunner = Callable[[str, float], Awaitable[str | None]]

# The first and last lines show that the output is whole. The variables would filter squeue's.
_SCRIPT = """\
export LC_ALL=C SLURM_TIME_FORMAT=%s
unset SQUEUE_ACCOUNT SQUEUE_LICENSES SQUEUE_NAMES SQUEUE_PARTITION SQUEUE_QOS SQUEUE_USERS
echo {nonce}
( {command} ) </dev/null 2>&1
printf '\\n{nonce} %s\\n' $?
"""
# Only the lines that are read are kept, so that thousands of nodes fit in the output.
_SHOW_NODES = """\
config=$(scontrol show config) && nodes=$(scontrol --all show nodes {name}) || exit
printf '%s\\n' "$config" "$nodes" |
grep -E '^Suspend|^NodeName=|^ +(NodeAddr|State|Partitions|BootTime|Reason|InstanceId)='"""
_SQUEUE = ("squeue", "--noheader", "--all", "--format=%i|%T|%S|%e|%N")
_SACCT = ("sacct", "--noheader", "--parsable2", "--allocations", "--duplicates")
_NOT_FOUND = 127
_NO_SUCH_NODE = "fleetwatch-doctor-no-such-node"


class SlurmError(Exception):
    """Slurm could not be asked. The message says why."""


class SlurmRefusal(SlurmError):
    """A command ran to its end, and failed."""


async def run_here(script: str, timeout: float) -> str | None:
    try:
        result = await shell.run(script, timeout, {})
    except OSError as error:
        raise SlurmError(f"no command could be run: {error.strerror}") from None
    return None if result.status is None else result.out


class SlurmClient:
    """One cluster's commands. Every method may raise SlurmError."""

    def __init__(self, run_script: ScriptRunner, timeout: float) -> None:
        self._run_script, self._timeout = run_script, timeout

    async def nodes(self) -> list[SlurmNode]:
        """Every node, in one call."""
        return parse_nodes(await self._run(_SHOW_NODES.format(name="")))

    async def node(self, name: str) -> SlurmNode:
        nodes = parse_nodes(await self._run(_SHOW_NODES.format(name=shlex.quote(name))))
        if len(nodes) != 1:
            raise SlurmError(f"scontrol shows no node {name}")
        return nodes[0]

    async def update(self, name: str, state: str, reason: str | None = None) -> None:
        reasons = [f"Reason={reason}"] if reason else []
        await self._call("scontrol", "update", f"NodeName={name}", f"State={state}", *reasons)

    async def may_update(self) -> bool:
        """Slurm checks the caller's rights before the node's name, so this changes nothing."""
        try:
            await self.update(_NO_SUCH_NODE, "UNDRAIN")
        except SlurmRefusal as refusal:
            if re.search("Invalid user id|permission denied", str(refusal)):
                return False
            if "Invalid node name" not in str(refusal):
                raise
        return True

    async def jobs_on(self, node: str) -> list[SlurmJob]:
        states = "--states=RUNNING,SUSPENDED,STOPPED,CONFIGURING"
        return parse_jobs(await self._call(*_SQUEUE, states, f"--nodelist={node}"))

    async def requeue(self, jobs: Sequence[SlurmJob]) -> list[SlurmJob]:
        """Returns those that Slurm requeued. It refuses an interactive or --no-requeue job."""
        ids = shlex.join(job.id for job in jobs)
        loop = f'for job in {ids}; do if scontrol requeue "$job"; then echo "$job"; fi; done'
        requeued = (await self._run(loop)).splitlines() if jobs else []
        return [job for job in jobs if job.id in requeued]

    async def runs_of(self, job_id: str) -> list[SlurmJob]:
        """A job's runs, from accounting. Without it, slurmctld remembers the last for a while."""
        queries = (
            (*_SACCT, "--format=JobID,State,Start,End,NodeList", f"--jobs={job_id}"),
            (*_SQUEUE, "--states=all", f"--jobs={job_id}"),
        )
        for query in queries:
            try:
                if runs := parse_jobs(await self._call(*query)):
                    return runs
            except SlurmRefusal as refusal:
                if query is queries[-1] and "Invalid job id" not in str(refusal):
                    raise
        return []

    async def _call(self, *words: str) -> str:
        return await self._run(shlex.join(words))

    async def _run(self, command: str) -> str:
        nonce = secrets.token_hex(8)
        text = await self._run_script(_SCRIPT.format(nonce=nonce, command=command), self._timeout)
        if text is None:
            raise SlurmError(f"Slurm gave no answer in {duration(self._timeout)}")
        whole = re.search(rf"{nonce}\n(.*)\n{nonce} (\d+)\n", text, re.DOTALL)
        if whole is None:
            raise SlurmError("Slurm's answer was cut short")
        output, status = whole[1], int(whole[2])
        if status == _NOT_FOUND:
            raise SlurmRefusal(
                "Slurm's commands are not on the PATH; install its client, "
                "or name a host that has it with via under [fleet.slurm]"
            )
        if status:
            raise SlurmRefusal(plain(redact(output)[-300:]) or f"a command exited {status}")
        return output
