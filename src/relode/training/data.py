"""The data module of the built-in data sets."""

from collections.abc import Callable, Iterable, Iterator

from pytorch_lightning import LightningDataModule

from relode.optim.objective import Batch
from relode.optim.stages.sequence import StageSequence
from relode.training.task import Task


class Batches:
    """A loader of batches that are in memory. A DataLoader would cost as much as a small model's whole step."""

    def __init__(self, count: int, make: Callable[[], Iterable[Batch]]) -> None:
        self.count, self.make = count, make

    @classmethod
    def of(cls, batches: Iterable[Batch]) -> "Batches":
        listed = list(batches)
        return cls(len(listed), lambda: listed)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        yield from self.make()


class TaskData(LightningDataModule):
    """The batches of the stage under way. With `repeats`, every epoch has those of the first."""

    def __init__(self, task: Task, sequence: StageSequence, repeats: bool) -> None:
        super().__init__()
        self.task, self.sequence, self.repeats = task, sequence, repeats

    def train_dataloader(self) -> Batches:
        assert self.sequence.run is not None
        return Batches(self.sequence.run.stage.objective.batches, self._rest_of_epoch)

    def val_dataloader(self) -> Batches | list:
        return Batches.of(self.task.batches("val")) or []

    def _rest_of_epoch(self) -> Iterator[Batch]:
        """The order follows from the count of steps, so a run can resume within an epoch."""
        run = self.sequence.run
        assert run is not None
        objective, (epoch, steps) = run.stage.objective, divmod(run.outcome.steps, run.steps_per_epoch)
        first = 0 if self.repeats else self.sequence.step - run.outcome.steps + epoch * objective.batches
        for index in range(steps * run.options.accumulate, objective.batches):
            yield objective.batch(first + index)
