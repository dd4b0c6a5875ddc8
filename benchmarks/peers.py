"""A cold `fleetwatch check` of real OpenSSH hosts, beside parallel shells that send its script.

One more row has pdsh fetch only the raw report and kernel log, and judge nothing.

python -m benchmarks.peers [--hosts 125] [--rounds 5] [--only pdsh ...]
"""

import argparse
import asyncio
import json
import os
import re
import resource
import shlex
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

import fleetwatch
from benchmarks.figures import row, spread
from benchmarks.hosts import Probe, open_rack

FAN_OUTS = (24, 128)
OUTCLASSED = 2  # a peer that takes this many times as long as the best runs only two rounds
OURS = "fleetwatch"
RAW = "pdsh-raw"
RAW_COMMAND = "nvidia-smi -q -x; dmesg"
TARGET, RAW_TARGET = 0.9, 1.0  # our time, as a fraction of theirs
# The program that each needs, and where it comes from.
PEERS = {
    "pdsh": ("pdsh", "sudo apt install pdsh"),
    RAW: ("pdsh", "sudo apt install pdsh"),
    "ClusterShell": ("clush", "the `bench` extra"),
    "parallel-ssh": ("python", "the `bench` extra"),
    "Ansible": ("ansible", "the `bench` extra"),
}
_SSH_CONFIG = """\
User {rack.user}
Port {rack.port}
IdentityFile "{rack.key}"
IdentitiesOnly yes
UserKnownHostsFile "{home}/.ssh/known_hosts"
BatchMode yes
"""


class Comparison:
    """Each tool gives its command line, and a count of the hosts that its output answers for."""

    def __init__(self, rack, programs):
        self.rack, self.probe, self.home = rack, Probe(), rack.rig.folder
        self.hosts = [host.address for host in rack.hosts]
        self.command = shlex.join(["sh", "-c", self.probe.script])
        (self.home / ".ssh").mkdir()
        (self.home / ".ssh/known_hosts").write_text("".join(host.known_as for host in rack.hosts))
        (self.home / ".ssh/config").write_text(_SSH_CONFIG.format(rack=rack, home=self.home))
        (self.home / "command").write_text(self.command)
        self.ssh_arguments = f"-F {self.home}/.ssh/config"  # ssh does not go by $HOME
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(Path(fleetwatch.__file__).parent.parent),
            "PDSH_SSH_ARGS_APPEND": self.ssh_arguments,
            "ANSIBLE_SSH_ARGS": self.ssh_arguments,
            "ANSIBLE_SSH_USETTY": "false",
        }
        ways = {
            "pdsh": self._pdsh,
            RAW: self._pdsh_raw,
            "ClusterShell": self._clush,
            "parallel-ssh": self._parallel_ssh,
            "Ansible": self._ansible,
        }
        self._tools = {name: partial(ways[name], path) for name, path in programs.items()}
        self._tools[OURS] = self._check

    def run(self, name, fan_out):
        """Seconds of wall time, of CPU in the client and its children, and of CPU in the hosts."""
        arguments, answers = self._tools[name](str(fan_out))
        began, before, all_before = time.monotonic(), _children_cpu(), _all_cpu()
        done = subprocess.run(
            arguments, cwd=self.home, env=self.environment, input="", capture_output=True, text=True
        )
        own = _children_cpu() - before
        spent = time.monotonic() - began, own, _all_cpu() - all_before - own
        if done.returncode or answers(done.stdout) != len(self.hosts):
            said = done.stdout[-1500:] + done.stderr[-1500:]
            raise SystemExit(f"FAILED: {name} did not get every host's whole answer:\n{said}")
        who = f"{name}, fan-out {fan_out}" if fan_out else name
        print(f"{who}: {spent[0]:.2f} s, {spent[1]:.2f} s of CPU", flush=True)
        return spent

    def _check(self, _):
        def healthy(output):
            return len(re.findall(r"^[\d.]+ +healthy$", output, re.MULTILINE))

        return [sys.executable, "-m", "fleetwatch", "check", *self.hosts], healthy

    def _pdsh(self, program, fan_out):
        how = ["-S", "-R", "ssh", "-f", fan_out, "-t", "60", "-w", ",".join(self.hosts)]
        return [program, *how, self.command.replace("%", "%%")], self._prefixed

    def _pdsh_raw(self, program, fan_out):
        def answers(output):
            endings = ("</nvidia_smi_log>", "Linux version")
            return min(output.count(ending) for ending in endings)

        arguments, _ = self._pdsh(program, fan_out)
        return [*arguments[:-1], RAW_COMMAND], answers

    def _clush(self, program, fan_out):
        how = ["-S", "-n", "-f", fan_out, "-o", self.ssh_arguments, "-w", ",".join(self.hosts)]
        return [program, *how, self.command], self._prefixed

    def _parallel_ssh(self, python, fan_out):
        driver, rack = Path(__file__).with_name("parallel_ssh.py"), self.rack
        how = [rack.user, str(rack.port), rack.key, fan_out]
        return [python, driver, *how, self.command, *self.hosts], self._prefixed

    def _ansible(self, program, fan_out):
        """`raw` is its quickest module: one ssh for each host, and no Python on the guest."""

        def answers(output):
            texts = re.split(r"^[\d.]+ \| CHANGED \| rc=0 >>$", output, flags=re.MULTILINE)
            return sum(map(self.probe.is_answered_by, texts))

        command = "exec {{ lookup('file', " + json.dumps(str(self.home / "command")) + ") }}"
        how = ["-i", ",".join(self.hosts) + ",", "-f", fan_out, "-m", "raw", "-a", command]
        return [program, "all", *how], answers

    def _prefixed(self, output):
        lines = defaultdict(list)
        for line in output.splitlines():
            host, _, text = line.partition(": ")
            lines[host].append(text)
        return sum(self.probe.is_answered_by("\n".join(lines[host])) for host in self.hosts)


def _children_cpu():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _all_cpu():
    """Of the whole computer, which is otherwise quiet."""
    user, nice, system, _, _, irq, softirq = Path("/proc/stat").read_text().split()[1:8]
    return sum(map(int, (user, nice, system, irq, softirq))) / os.sysconf("SC_CLK_TCK")


def find(name, folder):
    program = shutil.which(PEERS[name][0], path=f"{folder}:{os.environ['PATH']}")
    if name == "parallel-ssh" and program:
        lacks_it = subprocess.run([program, "-c", "import pssh"], capture_output=True).returncode
        return None if lacks_it else program
    return program


async def measure(programs, hosts, rounds):
    """Each peer's best fan-out, and everyone's runs. Its best trial is a peer's first round."""
    async with open_rack(hosts) as rack:
        comparison = Comparison(rack, programs)
        comparison.run(OURS, None)  # warms the caches
        trials = {name: min((comparison.run(name, n), n) for n in FAN_OUTS) for name in programs}
        trials[OURS] = comparison.run(OURS, None), None
        fan_outs = {name: fan_out for name, (_, fan_out) in trials.items()}
        runs = {name: [spent] for name, (spent, _) in trials.items()}
        walls, order = {name: timed[0][0] for name, timed in runs.items()}, list(runs)
        best = min(wall for name, wall in walls.items() if name != RAW)
        for number in range(1, rounds):
            for name in order:
                if number < 2 or name == OURS or walls[name] < OUTCLASSED * best:
                    runs[name].append(comparison.run(name, fan_outs[name]))
            order.append(order.pop(0))
        return fan_outs, runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=125)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--bin",
        default=os.environ.get("FLEETWATCH_PEERS", Path(sys.executable).parent),
        help="where the peers are installed; default: $FLEETWATCH_PEERS, or beside this Python",
    )
    options = parser.parse_args()
    programs = {name: path for name in options.only if (path := find(name, options.bin))}
    fan_outs, runs = asyncio.run(measure(programs, options.hosts, options.rounds))

    walls = {name: median(wall for wall, *_ in timed) for name, timed in runs.items()}
    results = {}
    for name, timed in runs.items():
        wall, own, hosts = zip(*timed, strict=True)
        cpu = f"its own CPU {median(own):.2f} s, the hosts' {median(hosts):.2f} s"
        results[name] = f"{spread(wall, ' s')}; {cpu}"
    print(row(f"Cold `check` of {options.hosts} hosts", results[OURS]))
    if same_script := [walls[name] for name in programs if name != RAW]:
        ratio = walls[OURS] / min(same_script)
        met = ratio <= TARGET
        is_settled = not met or len(same_script) == len(PEERS) - 1  # an absent peer might have won
        what = "… to the fastest peer that sends its script"
        print(row(what, f"{ratio:.2f}", f"at most {TARGET}", met if is_settled else None))
    if RAW in programs:
        ratio = walls[OURS] / walls[RAW]
        what = f"… to {RAW}, which runs only `{RAW_COMMAND}`"
        print(row(what, f"{ratio:.2f}", f"at most {RAW_TARGET}", ratio <= RAW_TARGET))
    for name in sorted(programs, key=walls.get):
        print(row(f"… {name}, fan-out {fan_outs[name]}", results[name]))
    for name in options.only:
        if name not in programs:
            print(row(f"… {name}", f"not installed, so left out; get it with {PEERS[name][1]}"))


if __name__ == "__main__":
    main()
