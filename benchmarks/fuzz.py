"""Fuzz each parser with a seeded mutator, from the repository's root:

    python -m benchmarks.fuzz [--seconds 15] [--seed 0] [SAMPLE...]

An input fails if it raises, takes over a second, or gives a finding that a terminal would obey.
"""

import argparse
import io
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from fleetwatch.guest import nvidia, saved
from fleetwatch.guest.logs.job_log import job_symptoms
from fleetwatch.guest.logs.kernel_log import kernel_symptoms
from fleetwatch.guest.saved import NotText
from fleetwatch.model.health import ProbeResult, worst_verdict
from fleetwatch.policy.diagnose import diagnose_alone
from tests.guest.test_logs import JOB, KERNEL
from tests.guest.test_saved import HEADER, SAMPLES

Parser = Callable[[bytes], ProbeResult]

TOKENS = [
    token.encode()
    for token in (
        *"<>&\"',;:[]()*/.\n\r\t\0 \x85\u202e\u00b2\u0663",
        *("\x1b[2J", "-1", "9" * 5000, "9E+99", "N/A", "Yes", "GPU is lost", "</gpu>", "&#0;"),
    )
]


def as_text(data: bytes) -> str:
    return data.decode(errors="replace")


def probed(data: bytes) -> ProbeResult:
    return nvidia.read(as_text(data), (0, 0, 0, 6, 14, 15, 18, 255)[len(data) % 8], ProbeResult())


def unprobed(data: bytes) -> ProbeResult:
    return nvidia.read(as_text(data), None, ProbeResult())


def kernel_log(data: bytes) -> ProbeResult:
    return ProbeResult(logged=tuple(kernel_symptoms(as_text(data).split("\n"))))


def job_log(data: bytes) -> ProbeResult:
    return ProbeResult(logged=tuple(job_symptoms(as_text(data).split("\n"))))


def any_file(data: bytes) -> ProbeResult:
    try:
        return saved.read_saved_file(io.BytesIO(data))
    except NotText:
        return unprobed(b"")


# Each parser, and what marks a sample as its own.
TARGETS: dict[str, tuple[Parser, bytes]] = {
    "xml": (probed, b"<nvidia_smi_log>"),
    "text": (unprobed, b"Attached GPUs"),
    "csv": (unprobed, b"ecc.errors"),
    "errors": (probed, b"NVML"),
    "kernel": (kernel_log, b"NVRM"),
    "job": (job_log, b"CUDA"),
    "inspect": (any_file, b""),
}


def mutate(samples: Sequence[bytes], chance: random.Random) -> bytes:
    data = chance.choice(samples)
    for _ in range(chance.randint(1, 6)):
        start = chance.randint(0, len(data))
        end = start + chance.choice((0, 1, 4, 40, 400))
        other = chance.choice(samples)
        at = chance.randint(0, len(other))
        patches = (chance.choice(TOKENS), chance.randbytes(2), other[at : at + 200], b"")
        data = data[:start] + chance.choice(patches) * chance.choice((1, 1, 1, 20)) + data[end:]
    return data[: chance.randint(0, len(data))] if chance.random() < 0.1 else data


def try_one(parser: Parser, data: bytes) -> str:
    began = time.process_time()
    findings = diagnose_alone(parser(data))
    json.dumps([finding.as_json() for finding in findings])
    assert all(finding.sentence.isprintable() for finding in findings)
    assert time.process_time() - began < 1
    return worst_verdict(findings).value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs="*", type=Path, help="more files to start from")
    parser.add_argument("--seconds", type=float, default=15, help="for each parser")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    corpus = [text.encode() for text, _ in (*SAMPLES, *KERNEL, *JOB, (HEADER, None))]
    corpus += [path.read_bytes()[:30_000] for path in options.samples]
    for name, (target, mark) in TARGETS.items():
        samples, chance = (
            [sample for sample in corpus if mark in sample],
            random.Random(options.seed),
        )
        verdicts: Counter[str] = Counter()
        deadline = time.monotonic() + options.seconds
        while time.monotonic() < deadline:
            data = mutate(samples, chance)
            try:
                verdicts[try_one(target, data)] += 1
            except Exception:
                print(f"{name} failed on {data!r}", file=sys.stderr)
                raise
        print(f"{name:<8}{verdicts.total():>9,} inputs  {dict(verdicts)}", flush=True)


if __name__ == "__main__":
    main()
