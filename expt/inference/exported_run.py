"""An ONNX file that `expt export` wrote, in the place of its run. Its notes say how a file becomes its input."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from expt._base.files import expanded
from expt.errors import ConfigError, DataError, require
from expt.inference.stored_run import Given, StoredRun, Weights

_NOTES = {"data": dict, "task": dict, "transforms": dict, "prediction": dict, "class_names": list}


class _Session(nn.Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        require("onnx", "Predicting with an ONNX file", "onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        options.enable_cpu_mem_arena = False  # it keeps memory for each size of window
        try:
            self.session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors have no other base
            raise DataError(f"{path} cannot be loaded: {' '.join(str(error).split())[:200]}") from error

    def forward(self, first: Tensor, second: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        """It is given one sample, so a packed batch is a dense one without its first axis."""
        given = [each.cpu() if offsets is None else each.cpu()[None] for each in (first, second) if each is not None]
        try:
            feed = {each.name: value.numpy() for each, value in zip(self.session.get_inputs(), given, strict=True)}
            output = torch.from_numpy(self.session.run(None, feed)[0])
        except Exception as error:
            raise DataError(f"the ONNX file does not take it: {' '.join(str(error).split())[:200]}") from error
        return output[0] if offsets is not None and output.ndim > 2 else output


class ExportedRun(StoredRun):
    def __init__(self, file: str | Path, trust: bool, weights: Weights, given: Given) -> None:
        if weights != "auto" or given.model is not None:
            raise ConfigError(f"{file} holds one model with one set of weights. Drop the choice of them.")
        self._session = _Session(expanded(file))
        super().__init__(file, trust, "raw", given)

    def _read(self, run: str | Path) -> tuple[Path, dict[str, Any]]:
        texts = self._session.session.get_modelmeta().custom_metadata_map
        try:
            notes = {name: json.loads(texts[name]) for name in _NOTES}
            more = notes["prediction"]
            is_whole = (
                all(isinstance(notes[name], kind) for name, kind in _NOTES.items()) and "_target_" in notes["task"]
            )
            data = notes["data"] | {"transforms": {"val": notes["transforms"], "vote": more["vote"]}}
            checkpoint = {name: dict(more[name]) for name in ("inputs", "data", "data_settings")}
        except (KeyError, TypeError, ValueError, RecursionError):
            is_whole = False
        if not is_whole:
            raise DataError(f"{run} does not say how files become its input. Export it with this version of expt.")
        if checkpoint["inputs"].get("fields") and len(self._session.session.get_inputs()) > len(
            checkpoint["inputs"]["arguments"]
        ):
            raise ConfigError(f"{run} takes further inputs than pos and x. Predict with its run.")
        config = {"data": data, "task": notes["task"], "model": {"_target_": "torch.nn.Identity"}}
        return expanded(run), checkpoint | {"config": config, "class_names": notes["class_names"], "step": 0}

    def model(self) -> nn.Module:
        return self._session.eval()
