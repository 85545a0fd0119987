"""How a user's ModelCheckpoint writes and removes its files."""

from pathlib import Path
from typing import Any

from pytorch_lightning.plugins import TorchCheckpointIO

from relode.errors import InputError
from relode.folder import RUN_FILES, holds_a_run
from relode.models.checkpoints import write_checkpoint


class GuardedCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes are not atomic and swallow a PermissionError, and it removes whatever path a callback
    names, which after resuming is a path from last.ckpt."""

    def __init__(self, run: Path) -> None:
        super().__init__()
        self.run, self.written = run.resolve(), set[Path]()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        place = _place(path)
        if self._is_reserved(place):
            raise InputError(
                f"A callback would write over the run's own {path}. Give it another dirpath or filename."
            )
        write_checkpoint(place, checkpoint)
        self.written.add(place)

    def remove_checkpoint(self, path: Any) -> None:
        """Only a checkpoint within the run, or one that this very process has written."""
        place = _place(path)
        is_within = (
            place.is_relative_to(self.run) and place.suffix == ".ckpt" and not self._is_reserved(place)
        )
        if (is_within or place in self.written) and place.is_file():
            place.unlink()

    @staticmethod
    def _is_reserved(place: Path) -> bool:
        return place.name.lower() in RUN_FILES and holds_a_run(place.parent)


def _place(path: Any) -> Path:
    """The file's own entry in its folder, though it be a link."""
    return Path(path).parent.resolve() / Path(path).name
