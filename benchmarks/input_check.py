"""What the manifest adds to a run, by the number of data files: python -m benchmarks.input_check

The data set lists a folder of small files and reads a few of them. The same runs with the manifest's work left out
are the baseline, so the listing itself is in neither figure.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DATA = """
import os, time, torch, expt

if os.environ.get("WITHOUT_MANIFEST"):
    from expt.runs import folder, opening
    folder.RunFolder.record_inputs = opening.unchecked_inputs = lambda *_: ()

class Files(torch.utils.data.Dataset):
    def __init__(self, root):
        self.files = [entry.path for part in os.scandir(root) for entry in os.scandir(part)]
    def __len__(self):
        return len(self.files)
    def __getitem__(self, index):
        with open(self.files[index], "rb") as file:
            return torch.tensor(list(file.read(4)), dtype=torch.float32), index % 2

def load(root):
    return expt.Splits(Files(root), [(torch.zeros(4), 0)], num_classes=2)

class FirstStep:
    def on_step(self, run):
        print("first step at", time.time())
"""
RUN = ["data=files", "model=linear", "engine.max_steps=1", "+callbacks.first._target_=files.FirstStep"]


def make_project(folder, count):
    configs = {
        "data/files": "_target_: files.load\nroot: d",
        "model/linear": "{_target_: torch.nn.Linear, _args_: [4, 2]}",
    }
    for name, text in configs.items():
        (path := folder / f"conf/{name}.yaml").parent.mkdir(parents=True)
        path.write_text(text)
    (folder / "files.py").write_text(DATA)
    for number in range(count):
        if number % 1000 == 0:
            (part := folder / "d" / str(number // 1000)).mkdir(parents=True)
        (part / f"{number}.bin").write_bytes(os.urandom(256))


def seconds_of(folder, name, is_baseline):
    """The seconds to a new run's first step and to its end, and those to show it when it has finished."""
    command = [sys.executable, "-m", "expt.run", *RUN, f"name={name}"]
    options = {"cwd": folder, "env": os.environ | {"WITHOUT_MANIFEST": "1" if is_baseline else ""}, "text": True}
    start = time.time()
    output = subprocess.check_output(command, stderr=subprocess.STDOUT, **options)
    end = time.time()
    assert "already finished" in subprocess.check_output(command, stderr=subprocess.STDOUT, **options)
    return float(output.partition("first step at")[2].split()[0]) - start, end - start, time.time() - end


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[10_000, 100_000, 1_000_000])
    print("| Files | To the first step | To the end of a new run | To show the finished run |\n|---|---|---|---|")
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as scratch:
            make_project(Path(scratch), count)
            rounds = [[seconds_of(scratch, f"r{n}{each}", each) for each in (False, True)] for n in range(3)]
        added = (statistics.median(ours[i] - bare[i] for ours, bare in rounds) for i in range(3))
        print(f"| {count:,} | {' | '.join(f'{each:+.2f} s' for each in added)} |", flush=True)


if __name__ == "__main__":
    main()
