"""Data-parallel training that checkpoints each step. Usage: train.py FOLDER [STEP_TO_WAIT_AT]

At that step it waits, as for a long checkpoint, until the file FOLDER/carry-on exists.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEPS = 20
folder, wait_at = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None
checkpoint = folder / "checkpoint.pt"

dist.init_process_group("gloo")
rank = dist.get_rank()
first, weights = torch.load(checkpoint) if checkpoint.exists() else (0, torch.zeros(8))
print(f"rank {rank} resumes at step {first}", flush=True)
(Path.home() / "pids").write_text(f"{os.getpid()}\n")
dist.barrier()
for step in range(first, STEPS):
    if step == wait_at and first == 0:
        (folder / "waiting").touch()
        while not (folder / "carry-on").exists():
            time.sleep(0.1)
    (Path.home() / "step").write_text(f"{step}\n")
    inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(step * 100 + rank))
    errors = inputs @ weights - inputs @ torch.arange(8.0)
    gradient = inputs.T @ errors / 16
    dist.all_reduce(gradient)
    weights -= 0.02 * gradient
    if rank == 0:
        torch.save((step + 1, weights), folder / "draft")
        (folder / "draft").replace(checkpoint)
    dist.barrier()
if rank == 0:
    (folder / "result").write_text(f"{weights.tolist()}\n")
dist.destroy_process_group()
