"""A model as the folder that Hugging Face's `from_pretrained` reads. Of a PEFT model, that is the adapter."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from expt.ckpt.frozen import digest_of
from expt.errors import ConfigError, ExptError

NOTES_FILE = "expt.json"


def _saveable(model: nn.Module) -> Any:
    """The model, or the part of a wrapper that has all its parameters."""
    count = len(list(model.parameters()))
    for module in model.modules():
        if hasattr(module, "save_pretrained") and len(list(module.parameters())) == count:
            return module
    raise ConfigError(
        f"The model is a {type(model).__name__}, and no part with all its parameters has save_pretrained. Write its "
        "weights with --format safetensors."
    )


def _check(model: nn.Module, folder: Path, trained: set[str]) -> int:
    """Count the written tensors, and look for each trained one by its value, as the libraries rename them."""
    written = [
        digest_of(t) for path in folder.rglob("*.safetensors") for t in safetensors.torch.load_file(path).values()
    ]
    lost = [name for name, each in model.named_parameters() if name in trained and digest_of(each) not in written]
    if lost and hasattr(_saveable(model), "peft_config"):
        raise ExptError(
            f"Nothing was written, as the adapter would lack {lost[0]}, which was trained. Name its module in PEFT's "
            "modules_to_save, or write all weights with --format safetensors."
        )
    if not written:
        raise ExptError("Nothing was written, as save_pretrained gave no safetensors file. Use --format safetensors.")
    return len(written)


def _name_classes(saveable: Any, names: Sequence[str]) -> None:
    """Give a transformers model the run's class names, in place of LABEL_0 or those of its earlier task."""
    config = getattr(saveable, "config", None)
    are_numbers = all(name == str(number) for number, name in enumerate(names))  # the data had no names
    if not are_numbers and len(getattr(config, "id2label", None) or ()) == len(names):
        vars(config).update(id2label=dict(enumerate(names)), label2id={name: i for i, name in enumerate(names)})


def write_model_folder(model: nn.Module, trained: set[str], class_names: Sequence[str], out: Path, notes: str) -> str:
    """Write the folder, and describe it. `trained` names the parameters that the run changed."""
    saveable = _saveable(model)
    if out.exists() and not (out.is_dir() and ((out / NOTES_FILE).is_file() or not any(out.iterdir()))):
        raise ConfigError(f"{out} exists, and is no earlier export. Name a new folder with --out.")
    _name_classes(saveable, class_names)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.absolute().parent) as scratch:
        saveable.save_pretrained(staged := Path(scratch, "new"))
        count = _check(model, staged, trained)
        (staged / NOTES_FILE).write_text(notes)
        if out.exists():  # the user's own files there, such as a tokenizer's, stay
            ignored = shutil.ignore_patterns(
                "*.safetensors", "*.safetensors.index.json", *(p.name for p in staged.iterdir())
            )
            shutil.copytree(out, staged, symlinks=True, ignore=ignored, dirs_exist_ok=True)
            out.rename(Path(scratch, "old"))
        staged.rename(out)
    return f"It holds {count} tensors, as {type(saveable).__name__}.save_pretrained writes them."
