"""TensorBoard's event file.

It is written directly, not through torch's SummaryWriter: that one writes from a thread, so a
checkpoint could get ahead of it, and it cannot take back the steps that a resume repeats.
"""

import io
import os
import re
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from expt._base.files import flush_to_disk
from expt.log.media import Media, picture_of

_HEADER, _FOOTER = struct.Struct("<QI"), 4  # a record's length and checksums


def _bytes_up_to(path: Path, step: int) -> int:
    """How much of the file holds whole events from training up to `step`."""
    content, end = path.read_bytes(), 0
    while end + _HEADER.size <= len(content):
        start = end + _HEADER.size
        stop = start + _HEADER.unpack_from(content, end)[0]
        if stop == start or stop + _FOOTER > len(content):
            break
        try:
            event = Event.FromString(content[start:stop])
        except DecodeError:
            break
        if event.step > step or event.HasField("session_log"):
            break
        end = stop + _FOOTER
    return end


def _as_markdown(text: str) -> str:
    """Put all but a plain sentence into a block of code, as TensorBoard renders text as Markdown."""
    if re.fullmatch(r"[A-Za-z][A-Za-z0-9 .,;:'?!-]*", text):
        return text
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


class EventFile:
    """An attempt's event file. It opens after `step`: what earlier attempts wrote beyond it is dropped."""

    def __init__(self, folder: Path, step: int, hyperparameters: Mapping[str, Any]) -> None:
        folder.mkdir(exist_ok=True)
        # Each attempt adds a file, because a TensorBoard that is running never reads an old one again.
        earlier = sorted(folder.glob("events.out.tfevents.*.expt-*"))
        for path in earlier:
            os.truncate(path, _bytes_up_to(path, step) if step else 0)
        self.path = folder / f"events.out.tfevents.{int(time.time())}.expt-{len(earlier):04d}"
        self._write(file_version="brain.Event:2")
        if not any(path.stat().st_size for path in earlier):
            plain = {k: v if isinstance(v, int | float | str) else str(v) for k, v in hyperparameters.items()}
            self._write(summary=hparams_pb(plain))

    def _write(self, **fields: Any) -> None:
        with self.path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def write(self, step: int, values: Mapping[str, float], pictures: Mapping[str, Image.Image]) -> None:
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step=step, summary=Summary(value=scalars))
        for tag, picture in pictures.items():
            self._write_picture(step, tag, picture)

    def _write_picture(self, step: int, tag: str, picture: Image.Image) -> None:
        picture.save(png := io.BytesIO(), "PNG")
        width, height = picture.size
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=png.getvalue())
        self._write(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def write_media(self, step: int, name: str, media: Media) -> None:
        if "pixels" in media:
            self._write_picture(step, name, picture_of(media))
        elif "text" in media:
            self._write(step=step, summary=text_pb(name, _as_markdown(media["text"])))
        else:
            edges, counts, sums = media["edges"], media["counts"], {key: media[key] for key in ("sum", "sum_squares")}
            bins = HistogramProto(
                min=edges[0], max=edges[-1], num=sum(counts), bucket_limit=edges[1:], bucket=counts, **sums
            )
            self._write(step=step, summary=Summary(value=[Summary.Value(tag=name, histo=bins)]))

    def mark_end_of_training(self, step: int) -> None:
        self._write(step=step, session_log=SessionLog(status=SessionLog.STOP))

    def flush_to_disk(self) -> None:
        flush_to_disk(self.path)

    def close(self, status: str) -> None:
        """Do nothing, as no file is held open."""
