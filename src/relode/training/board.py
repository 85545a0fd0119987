"""What a run shows in TensorBoard and in figures/."""

import io
import time
import warnings
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from relode.errors import InputError
from relode.storage import write_bytes

BOOKKEEPING = ("constant/", "evaluations/", "steps", "refined/agrees")


class Board:
    """Writes events as they come, not from a thread, so that a full disk is an error and not a hang."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.step = folder, 0
        self.pending = io.BytesIO()
        self.records = RecordWriter(self.pending)
        self.path = folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}.relode"
        self._add(file_version="brain.Event:2")

    def begin(self, step: int) -> None:
        """Start at `step`. TensorBoard drops what an earlier, killed attempt logged past it."""
        self.step = step
        if step:
            self._add(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, values: dict[str, Any], step: int | None = None) -> None:
        self.step = self.step if step is None else step
        numbers = [
            Summary.Value(tag=tag, simple_value=x) for tag, x in values.items() if isinstance(x, int | float)
        ]
        self._add(step=self.step, summary=Summary(value=numbers))

    def results(self, metrics: dict[str, Any]) -> None:
        """Without the bookkeeping, which TensorBoard's alphabetical order would put before the scores."""
        self.scalars({key: x for key, x in metrics.items() if not key.startswith(BOOKKEEPING)})

    def figure(self, name: str, figure: Figure | bytes) -> None:
        """A figure as a PNG, or the bytes of a GIF, in figures/ and among the images."""
        buffer = io.BytesIO(figure if isinstance(figure, bytes) else b"")
        if isinstance(figure, Figure):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing")
                figure.savefig(buffer, format="png", pil_kwargs={"compress_level": 3})
        content = buffer.getvalue()
        write_bytes(
            self.folder / "figures" / f"{name}.{'png' if isinstance(figure, Figure) else 'gif'}", content
        )
        width, height = Image.open(buffer).size
        image = Summary.Image(height=height, width=width, colorspace=4, encoded_image_string=content)
        self._add(step=self.step, summary=Summary(value=[Summary.Value(tag=name, image=image)]))

    def hyperparameters(self, settings: dict[str, Any]) -> None:
        """Without an experiment's summary, TensorBoard makes columns of all runs' settings and scalars."""
        values = {key: x if isinstance(x, int | float | str) else str(x) for key, x in settings.items()}
        # The tab shows only the start of a name, and averages runs that share one.
        self._add(
            summary=hparams_pb(values, trial_id=f"{self.folder.name} in {self.folder.absolute().parent}")
        )

    def flush(self) -> None:
        try:
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("ab") as file:
                file.write(self.pending.getvalue())
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}. Choose another folder.") from None
        self.pending.seek(0)
        self.pending.truncate()

    def _add(self, **content: Any) -> None:
        self.records.write(Event(wall_time=time.time(), **content).SerializeToString())
