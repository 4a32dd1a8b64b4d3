"""Each rank's peak memory under FSDP, with whole checkpoints and with sharded ones. It needs Linux.

Two CPU ranks train 100.7 million parameters with AdamW. A first process saves twice and ends, and a second resumes.
The peaks are of resident memory:
up to the first step, from there to that end, and up to the first step of the resume.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import expt
from benchmarks.side_by_side import resident_bytes

LAYERS, WIDTH = 24, 2048


class Watch:
    """Ends the process after its second save has begun, so the first is on disk."""

    def on_start(self, run):
        self.first = run.step
        self.show("resuming" if run.step else "starting")
        Path("/proc/self/clear_refs").write_text("5")  # the peak counts from here

    def on_step(self, run):
        if self.first or run.step == 5:
            if not self.first:
                self.show("training and saving")
            expt.dist.barrier()
            os._exit(0)

    def show(self, stage):
        peaks = expt.dist.all_gather_objects(resident_bytes("VmHWM") / 1e9)
        if expt.dist.rank() == 0:
            print(
                f"  {stage}: " + ", ".join(f"rank {rank} {peak:.2f} GB" for rank, peak in enumerate(peaks)), flush=True
            )


def train(folder, sharded):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    data = expt.Splits(torch.utils.data.TensorDataset(torch.randn(64, WIDTH), torch.arange(64)))
    settings = {"batch_size": 4, "precision": "fp32", "keep_freed_memory": False, "log": expt.Log(level="error")}
    ckpt, dist = expt.Checkpoints(sharded=sharded, every_steps=2), expt.Dist(device="cpu", strategy="fsdp")
    expt.Engine(model, data, folder=folder, ckpt=ckpt, dist=dist, callbacks={"w": Watch()}, **settings).fit()


def main():
    for sharded in (False, True):
        print(f"ckpt.sharded={str(sharded).lower()}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(2):
                launch = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
                subprocess.run([*launch, "-m", __spec__.name, folder, str(sharded)], check=True)


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2] == "True") if sys.argv[1:] else main()
