"""Everything about a finished run that must not depend on how it got there."""

import json

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


def as_bits(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: as_bits(item) for key, item in value.items()}
    return [as_bits(item) for item in value] if isinstance(value, list | tuple) else repr(value)


def events(folder):
    """Reads a run's events without TensorBoard's purging, so that a repeated step shows."""
    return [
        (event.step, value.tag, repr(value.simple_value), value.image.encoded_image_string)
        for path in sorted((folder / "tensorboard").iterdir())
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
    ]


def essence(folder):
    result = json.loads((folder / "result.json").read_text())
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    found = {
        "result": {key: result[key] for key in ("status", "step", "best_step", "metrics")},
        "metrics.jsonl": [{key: value for key, value in row.items() if key != "time"} for row in rows],
        "tensorboard": events(folder),
    }
    for path in (folder / "checkpoints").glob("*.pt"):
        if not path.name.startswith("step-"):
            checkpoint = torch.load(path, weights_only=True)
            checkpoint["trained_on"] = [marks for _, marks in checkpoint.get("trained_on", ())]  # without the runs' ids
            learnt = checkpoint.keys() - {"config", "origin"}  # which tell how the run was started
            found |= {f"{path.name}: {key}": as_bits(checkpoint[key]) for key in learnt}
    return found


def differences(first, second):
    """The names of whatever differs between two run folders."""
    a, b = essence(first), essence(second)
    return sorted(key for key in a | b if a.get(key) != b.get(key))
