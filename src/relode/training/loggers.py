"""Lightning's TensorBoardLogger with one event file in a run's tensorboard/, and logging of figures."""

import io
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from PIL import Image
from pytorch_lightning import loggers
from pytorch_lightning.utilities import rank_zero_only
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from relode.errors import InputError
from relode.storage import write_bytes

# Lightning asks after every logged step, and TensorBoard reloads every five seconds.
SECONDS_BETWEEN_WRITES = 3.0
EVENT_FILES = "events.out.tfevents.*.relode"
LONGEST_NAME = 200  # bytes, within the 255 that file systems allow


class EventFile(FileWriter):
    """Writes in the caller's thread, so that a full disk is an error there and no message from another.

    `step` is where this process starts. What an earlier, killed one logged past it is dropped at the first write,
    and so are its settings, since TensorBoard would show those and not the new ones.
    """

    def __init__(self, folder: Path, step: int) -> None:
        self.path, self.pending = folder / f"events.out.tfevents.{time.time_ns()}.relode", io.BytesIO()
        self.add_event(Event(file_version="brain.Event:2"))
        # Enough for TensorBoard's Python loader, but its usual, fast one ignores this mark.
        self.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step + 1)
        self.step, self.earlier = step, sorted(folder.glob(EVENT_FILES))

    def get_logdir(self) -> str:
        return str(self.path.parent)

    def add_event(self, event: Event, step: int | None = None, walltime: float | None = None) -> None:
        event.wall_time, event.step = walltime or time.time(), int(step or 0)
        RecordWriter(self.pending).write(event.SerializeToString())

    def flush(self) -> None:
        try:
            while self.earlier:
                _drop(self.earlier.pop(), lambda event: event.step > self.step or _holds_settings(event))
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.write(self.pending.getvalue())
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}. Choose another folder.") from None
        self.pending = io.BytesIO()

    def drop_settings(self) -> None:
        self.flush()
        _drop(self.path, _holds_settings)

    def close(self) -> None:
        self.flush()


def _holds_settings(event: Event) -> bool:
    return any(value.metadata.plugin_data.plugin_name == "hparams" for value in event.summary.value)


def _drop(path: Path, is_outdated: Callable[[Event], bool]) -> None:
    """Remove those summaries. Each record is an event's size in 8 bytes, a checksum in 4, the event, and a checksum."""
    content, kept, start = path.read_bytes(), [], 0
    while (end := start + 16 + int.from_bytes(content[start : start + 8], "little")) <= len(content):
        with suppress(DecodeError):
            event = Event.FromString(content[start + 12 : end - 4])
            if not (event.HasField("summary") and is_outdated(event)):
                kept.append(content[start:end])
        start = end
    if sum(map(len, kept)) < len(content):
        write_bytes(path, b"".join(kept))


class Writer(SummaryWriter):
    file_writer: Any
    all_writers: Any

    def __init__(self, events: EventFile) -> None:
        self.events = events
        super().__init__(events.get_logdir())

    def _get_file_writer(self) -> EventFile:
        self.file_writer, self.all_writers = self.events, {self.events.get_logdir(): self.events}
        return self.events


class TensorBoardLogger(loggers.TensorBoardLogger):
    """TensorBoard calls a run by its folder, so a sweep's job logs into tensorboard/`title`, and stays there."""

    def __init__(self, folder: Path, step: int = 0, title: str = "") -> None:
        earlier = next((folder / "tensorboard").rglob(EVENT_FILES), None)
        place = earlier.parent if earlier else folder / "tensorboard" / _as_folder_name(title)
        super().__init__(
            folder, name="", version="", sub_dir=place.relative_to(folder), default_hp_metric=False
        )
        self.events, self.next_write = EventFile(place, step), 0.0
        self._experiment = Writer(self.events)
        # The HParams tab shows only the start of a name, and averages runs that share one.
        label = folder.name if place == folder / "tensorboard" else f"{folder.name} {place.name}"
        self.trial, self.settings = f"{label} in {folder.absolute().parent}", dict[str, Any]()

    @rank_zero_only
    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        """Without an experiment's summary, TensorBoard makes columns of all runs' settings and scalars."""
        if self.settings:
            self.events.drop_settings()
        given = params if isinstance(params, Mapping) else vars(params)
        self.settings |= {key: x if isinstance(x, int | float | str) else str(x) for key, x in given.items()}
        self.events.add_summary(hparams_pb(self.settings, self.trial))

    @rank_zero_only
    def save(self) -> None:
        if time.monotonic() >= self.next_write:
            self.next_write = time.monotonic() + SECONDS_BETWEEN_WRITES
            self.events.flush()


def _as_folder_name(title: str) -> str:
    name = re.sub(r"[^\w=,.+\[\]-]", "_", title)
    return name.encode()[:LONGEST_NAME].decode(errors="ignore").rstrip(".")


def log_image(logger: loggers.Logger, name: str, content: bytes, step: int) -> None:
    """A PNG or a GIF as it is, which `add_image` could not take. Other loggers have the file in figures/."""
    if isinstance(logger, loggers.TensorBoardLogger):
        width, height = Image.open(io.BytesIO(content)).size
        image = Summary.Image(height=height, width=width, colorspace=4, encoded_image_string=content)
        logger.experiment._get_file_writer().add_summary(
            Summary(value=[Summary.Value(tag=name, image=image)]), step
        )
