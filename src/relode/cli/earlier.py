"""What a run held before it was resumed, which a resumption that fails must not cost."""

import shutil
from contextlib import suppress
from pathlib import Path

from relode.errors import InputError
from relode.folder import (
    CONFIG,
    CURVES,
    FINISHED_COPY,
    LAST,
    METRICS,
    MODEL,
    OVERRIDES,
    RESOLVED,
    read_plain,
)
from relode.storage import replacing, write_bytes

TEXTS = (CONFIG, OVERRIDES, RESOLVED, CURVES, METRICS)
# With these the copy is a run of its own, to load, report or resume. metrics.json is last, and marks it as whole.
COPIED = (MODEL, LAST, *TEXTS)


class EarlierRun:
    """Made before the `folder` is written to. A finished run is copied, and the copy stays until it is finished again."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.copy = folder, folder / FINISHED_COPY
        self.last = _identity(folder / LAST)
        self.was_finished = _is_finished(folder)
        paths = [folder / name for name in TEXTS if self.last or self.was_finished]
        self.texts = {path: path.read_bytes() for path in paths if path.is_file()}
        if self.was_finished:
            self.drop_copy()
            for name in COPIED:
                _copy(folder / name, self.copy / name)

    @property
    def has_copy(self) -> bool:
        return (self.copy / METRICS).exists()

    def restore(self, error: BaseException) -> bool:
        """Put it back, if it has not trained on and was finished or the resumption is refused. Returns whether."""
        is_refused = bool(self.texts) and isinstance(error, InputError)
        if _identity(self.folder / LAST) != self.last or not (self.was_finished or is_refused):
            return False
        if self.was_finished:
            _copy(self.copy / MODEL, self.folder / MODEL)
        for path, content in self.texts.items():
            write_bytes(path, content)
        if self.was_finished:
            self.drop_copy()
        return True

    def drop_copy(self) -> None:
        """Whatever else a user has put there stays."""
        with suppress(OSError):
            for name in reversed(COPIED):
                (self.copy / name).unlink(missing_ok=True)
            self.copy.rmdir()


def _is_finished(folder: Path) -> bool:
    with suppress(InputError):
        return (read_plain(folder / METRICS, dict) or {}).get("status") == "finished"
    return False


def _copy(source: Path, target: Path) -> None:
    """A link stays a link, so that no file from elsewhere is drawn into the run."""
    if source.is_file():
        with replacing(target) as partial:
            shutil.copyfile(source, partial, follow_symlinks=False)


def _identity(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None
