"""MLflow: one MLflow run for each expt run, with each step once, however often the run or the server stops.

A thread does all the talking. It sends those values of metrics.jsonl that the store does not have yet.
"""

import contextlib
import logging
import math
import os
import re
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL.Image import Image

from expt._base.files import atomic_writer
from expt._base.masking import masked
from expt._base.processes import RUNS_ELSEWHERE, exclusively
from expt._base.trees import as_typed
from expt._base.validation import Checked
from expt.errors import ConfigError, require
from expt.log.media import Media, picture_of
from expt.runs.folder import RunFolder
from expt.runs.records import MetricsFile, Status

log = logging.getLogger(__name__)
_SECONDS_TO_RETRY, _SECONDS_TO_FINISH = 30, 60
_SECONDS_TO_STOP = 8  # a requeue may be waiting
_MOST_METRICS, _MOST_PARAMS, _MOST_MEDIA = 1000, 100, 100  # in one request; and waiting to be sent
_TAG = "expt.run"
# The client would try a server that is down for minutes, and send statistics of its use to its makers.
_CLIENT_SETTINGS = {"HTTP_REQUEST_MAX_RETRIES": "1", "HTTP_REQUEST_TIMEOUT": "20", "DISABLE_TELEMETRY": "true"}


@dataclass(frozen=True, kw_only=True)
class MLflow(Checked):
    """Settings for logging to MLflow, which `Log` takes. These are the `log.mlflow` keys.

    Args:
        tracking_uri: Where MLflow keeps its runs. By default as `MLFLOW_TRACKING_URI` says, or else `mlflow.db` in the
            working folder.
        experiment: MLflow's experiment, which is made if need be.
        tags: Tags for the MLflow run, by name.

    Raises:
        ConfigError: The extra `mlflow` is not installed.
    """

    tracking_uri: str | None = None
    experiment: str = "expt"
    tags: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        require("mlflow", "log=mlflow", "mlflow")
        if not (self.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")) and {"%", "?"} & set(str(Path.cwd())):
            raise ConfigError(f"MLflow would misread the % or ? in {Path.cwd()}. Set log.mlflow.tracking_uri.")


def _allowed(name: str) -> str:
    """A name as MLflow takes it for a key, which it also uses as a path."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    return "/".join("_" if part in ("", ".") else part.replace("..", "__") for part in parts)[:250]


class MLflowRun:
    def __init__(self, settings: MLflow, run: RunFolder) -> None:
        for name, value in _CLIENT_SETTINGS.items():
            os.environ.setdefault(f"MLFLOW_{name}", value)
        import mlflow  # here, as loader workers must not be forked while another thread imports it

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self._mlflow, self._settings, self._folder = mlflow, settings, run.path
        given = settings.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self._uri = given or f"sqlite:///{Path('mlflow.db').absolute()}"
        self._params = {_allowed(k): as_typed(v)[:6000] for k, v in run.spec.config_settings.items()}
        self._key = f"{run.spec.id}-{run.record.attempts[0].started!r}"  # starting afresh gives a new first attempt
        self._rows: deque[Mapping[str, Any]] = deque(MetricsFile(run.path).rows())
        self._media: deque[Callable[[Any, str], object]] = deque(maxlen=_MOST_MEDIA)
        self._client: Any = None
        self._run_id, self._sent = "", set[tuple[str, int]]()
        self._end: str | None = None
        self._error: Exception | None = None
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="expt-mlflow", daemon=True)
        self._thread.start()

    def _find_or_create(self, client: Any) -> Any:
        experiment = client.get_experiment_by_name(self._settings.experiment)
        place = experiment.experiment_id if experiment else client.create_experiment(self._settings.experiment)
        found = client.search_runs([place], f"tags.`{_TAG}` = '{self._key}'")
        tags = {str(name): str(value) for name, value in masked(dict(self._settings.tags)).items()} | {_TAG: self._key}
        return found[0] if found else client.create_run(place, tags=tags, run_name=self._folder.name)

    def _create_database(self) -> None:
        """Make a missing SQLite store elsewhere first, as MLflow can never open one whose making was broken off."""
        is_sqlite = re.fullmatch(r"sqlite:///([^?%:]+)", self._uri)
        if is_sqlite and not (path := Path(is_sqlite[1])).exists():
            with tempfile.TemporaryDirectory(prefix="expt-") as scratch:
                self._mlflow.MlflowClient(f"sqlite:///{scratch}/new.db").search_experiments()
                path.parent.mkdir(parents=True, exist_ok=True)
                if not path.exists():
                    with atomic_writer(path) as file:
                        file.write(Path(scratch, "new.db").read_bytes())

    def _connect(self) -> None:
        turn = self._folder.with_name(".mlflow.lock")  # the jobs of a sweep would all create the store at once
        is_file = not self._uri.startswith(("http:", "https:"))
        with exclusively(turn, "opening MLflow's store", RUNS_ELSEWHERE) if is_file else contextlib.nullcontext():
            self._create_database()
            run = self._find_or_create(client := self._mlflow.MlflowClient(self._uri))
        self._run_id = run.info.run_id
        params = [self._mlflow.entities.Param(*item) for item in self._params.items() if item[0] not in run.data.params]
        for first in range(0, len(params), _MOST_PARAMS):
            client.log_batch(self._run_id, params=params[first : first + _MOST_PARAMS])
        self._sent = {
            (key, each.step) for key in run.data.metrics for each in client.get_metric_history(self._run_id, key)
        }
        client.update_run(self._run_id, "RUNNING")
        self._client = client

    def _send(self) -> None:
        """Send the waiting values, which are kept until the store has them."""
        rows, metrics = list(self._rows.copy()), {}
        for row in rows:
            for name, value in row.items():
                if name not in ("step", "epoch", "time") and (key := (_allowed(name), row["step"])) not in self._sent:
                    number, stamp = math.nan if value is None else value, int(1000 * row["time"])
                    metrics[key] = self._mlflow.entities.Metric(key[0], number, stamp, key[1])
        for first in range(0, len(metrics), _MOST_METRICS):
            self._client.log_batch(self._run_id, metrics=list(metrics.values())[first : first + _MOST_METRICS])
        self._sent.update(metrics)
        for _ in rows:
            self._rows.popleft()
        while self._media:
            self._media.popleft()(self._client, self._run_id)

    def _serve(self) -> None:
        while True:
            self._wake.clear()
            end = self._end
            try:
                if self._client is None:
                    self._connect()
                self._send()
                if end is not None:
                    self._client.update_run(self._run_id, end)
                self._error = None
            except Exception as error:  # noqa: BLE001 (its stores and transports have no common base)
                if self._error is None and end is None:
                    log.warning("MLflow failed: %.300s. The run goes on, and sends its values when it can.", error)
                self._client, self._error = None, error
            if end is not None:
                return
            self._wake.wait(None if self._error is None else _SECONDS_TO_RETRY)

    def write(self, step: int, values: Mapping[str, float], pictures: Mapping[str, Image]) -> None:
        self._rows.append({**values, "step": step, "time": time.time()})
        for name, picture in pictures.items():
            self._add_file("log_image", picture, f"{name}/{step}.png")
        if self._error is None:
            self._wake.set()

    def _add_file(self, method: str, content: Any, name: str) -> None:
        self._media.append(lambda client, run_id: getattr(client, method)(run_id, content, _allowed(name)))

    def write_media(self, step: int, name: str, media: Media) -> None:
        if "pixels" in media:
            self._add_file("log_image", picture_of(media), f"{name}/{step}.png")
        elif "text" in media:
            self._add_file("log_text", media["text"], f"{name}/{step}.txt")
        else:
            histogram = {key: list(map(float, media[key])) for key in ("counts", "edges")}
            self._add_file("log_dict", histogram, f"{name}/{step}.json")

    def mark_end_of_training(self, step: int) -> None:
        """Do nothing: the final scores have names of their own."""

    def flush_to_disk(self) -> None:
        """Do nothing: what a power cut keeps from being sent, the next attempt sends."""

    def close(self, status: Status) -> None:
        self._end = {"failed": "FAILED", "interrupted": "KILLED"}.get(status, "FINISHED")
        self._wake.set()
        self._thread.join(seconds := _SECONDS_TO_STOP if status == "interrupted" else _SECONDS_TO_FINISH)
        if self._thread.is_alive():
            raise TimeoutError(f"it has not taken the last values in {seconds} seconds")
        if self._error is not None:
            raise ConnectionError(f"{self._error!s:.300}")
