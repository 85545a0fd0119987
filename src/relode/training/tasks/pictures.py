"""Classification and segmentation of pictures, generated or a user's own."""

import math

import numpy as np
import torch

from relode.data.images import read_images, shapes
from relode.data.options import SampleOptions
from relode.data.samples import Samples, held_out
from relode.data.sets import DataSet
from relode.errors import InputError
from relode.figures import learning
from relode.figures.style import Figures
from relode.models.predictors import ImagePredictor
from relode.models.refinement import Metrics
from relode.training.scores import confusion, overlap
from relode.training.tasks.networks import Networks, Preset
from relode.training.tasks.supervised import SupervisedTask

MOST_SHAPES = 50_000
TEST_SHAPES = 256
# The default training sees about this many pixels, which takes a few minutes.
PIXELS = 2e7


def picture_set(data: SampleOptions, seed: int) -> DataSet:
    rng = np.random.default_rng(seed)
    if data.path:
        images = read_images(data.path[0])
        assert images.targets is not None
        samples = Samples(images.pixels, images.targets)
        is_test = held_out(images.targets, data.test_fraction or 0, rng)
    else:
        if (count := data.points or 0) > MOST_SHAPES:
            raise InputError(f"data.points={count} is past the limit of {MOST_SHAPES:,} pictures.")
        images, is_test = shapes(TEST_SHAPES + count, rng), np.arange(TEST_SHAPES + count) < TEST_SHAPES
        assert images.targets is not None
        samples = Samples(images.pixels, images.targets)
        if data.task == "classification":
            present = [(images.targets == index).any((1, 2)) for index in (1, 2)]
            samples = Samples(images.pixels, present[0] + 2 * present[1] - 1)
            images.classes = ["discs", "rectangles", "both"]
    train, validation = samples.take(~is_test), None
    if (aside := held_out(train.targets, data.validation_fraction or 0, rng)).any():
        train, validation = train.take(~aside), train.take(aside)
    return DataSet(
        spec={"channels": images.pixels.shape[1], "targets": ["class"], "classes": images.classes},
        train=train,
        test=samples.take(is_test),
        validation=validation,
        is_split=bool(data.path),
        notes=images.notes,
        settings={} if data.path else {"data.task": "segmentation"},
    )


class PicturesTask(SupervisedTask):
    def __init__(self, networks: Networks, data: SampleOptions) -> None:
        super().__init__(networks, data.batch_size)
        self.is_generated, pictures = not data.path, picture_set(data, self.training.seed)
        self.prepare(ImagePredictor, pictures, picture_preset(pictures.train))

    def score(self) -> Metrics:
        metrics = super().score()
        if self.is_generated and self.train[1].ndim == 3:
            cut = max(np.linspace(0, 3, 61), key=lambda cut: _threshold_overlap(cut, *self.train))
            metrics["threshold/test/iou"] = _threshold_overlap(cut, *self.held_out["test"])
        return metrics

    def figures(self) -> Figures:
        if self.train[1].ndim != 3:
            return super().figures()
        outputs, truth = (values[:6].cpu() for values in self.found[self.shown])
        pixels = self.held_out.get(self.shown, self.train)[0][: len(truth)].cpu().numpy()
        return super().figures() | {
            "masks": learning.masks(
                pixels, truth.numpy(), outputs.argmax(1).numpy(), self.model.classes or []
            )
        }


def _threshold_overlap(cut: float, pixels: torch.Tensor, masks: torch.Tensor) -> float:
    """The IoU of calling a pixel a disc above `cut`, and a rectangle below −`cut`."""
    values = pixels[:1024, 0]
    return overlap(confusion((values > cut) + 2 * (values < -cut), masks[:1024], 3))


def picture_preset(train: Samples) -> Preset:
    count, _, rows, columns = train.inputs.shape
    epochs = min(max(round(PIXELS / (count * rows * columns)), 5), max(40, 20_000 // count))
    if train.targets.ndim == 3:
        size = min(max(2**13 // (rows * columns), 1), count)
        return Preset(
            (8,), 8, 2.0, "relu", decay=1e-5, lr=0.01, batch_size=size, is_minibatch=True, epochs=epochs
        )
    # Blocks halve the resolution until about four pixels a side are left.
    blocks = min(max(round(math.log2(min(rows, columns) / 4)), 0) + 1, 5)
    widths = (16, 32) if blocks <= 2 else (8, 16, 32, 32, 32)[:blocks]
    size = min(max(2**16 // (rows * columns), 4), 32, count)
    return Preset(
        widths, 2, 1.0, "relu", decay=1e-4, lr=0.005, batch_size=size, is_minibatch=True, epochs=epochs
    )
