"""What a run shows: its progress and its figures."""

import sys
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ProgressBar

from relode.figures.style import save_figure
from relode.optim.stages.progress import Progress
from relode.training.loggers import log_image


class OneBar(ProgressBar):
    """One bar for the whole training, where Lightning's would start anew with every one-step epoch."""

    progress: Progress | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.progress = Progress(sys.stdout, is_enabled=trainer.is_global_zero)

    def disable(self) -> None:
        if self.progress:
            self.progress.close()

    def on_train_end(self, *_: Any) -> None:
        self.disable()

    def on_exception(self, *_: Any) -> None:
        self.disable()


class StageProgress(OneBar):
    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if self.progress:
            self.progress.show_stage(module.run)


class ModuleProgress(OneBar):
    """With the values that a user's module logs for the progress bar."""

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if self.progress:
            scores = ", ".join(f"{key} {value:.4g}" for key, value in trainer.progress_bar_metrics.items())
            limit = trainer.max_steps if trainer.max_steps > 0 else None
            epochs = f" of {trainer.max_epochs}" if trainer.max_epochs > 0 else ""
            self.progress.show(
                f"epoch {trainer.current_epoch + 1}{epochs}", trainer.global_step, limit, scores
            )


class SaveFigures(Callback):
    """Once the model is scored, writes the task's figures into the run's folder, and logs them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_test_end(self, trainer: Any, module: Any) -> None:
        for name, figure in module.task.figures().items():
            content = save_figure(self.folder, name, figure)
            for logger in trainer.loggers:
                log_image(logger, name, content, module.sequence.step)
