"""A user's own classes, as the tests of this folder name them in `_target_`."""

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split

SEEN = []


class Spy(pl.Callback):
    """Notes what a callback can see at each hook, and may stop the run."""

    def __init__(self, stop_at=None):
        self.stop_at = stop_at
        SEEN.clear()

    def note(self, hook, trainer, **more):
        metrics = {key: value.item() for key, value in trainer.callback_metrics.items()}
        SEEN.append(
            metrics | {"hook": hook, "step": trainer.global_step, "epoch": trainer.current_epoch} | more
        )

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.note("batch", trainer, index=index, batch=batch, lr=trainer.optimizers[0].param_groups[0]["lr"])
        trainer.should_stop |= trainer.global_step == self.stop_at

    def on_validation_batch_end(self, trainer, module, outputs, batch, index):
        self.note("val batch", trainer, batch=batch, outputs=outputs)

    def on_validation_end(self, trainer, module):
        self.note("val", trainer)

    def on_test_batch_end(self, trainer, module, outputs, batch, index):
        self.note("test batch", trainer, batch=batch, outputs=outputs)

    def on_test_end(self, trainer, module):
        self.note("test", trainer)


class Unsaveable(pl.Callback):
    def state_dict(self):
        return {"best": np.float64(1)}


class Notebook(Logger):
    name, version = "notebook", 0

    def __init__(self, save_dir):
        super().__init__()
        SEEN[:] = [save_dir]

    def log_hyperparams(self, params):
        SEEN.append(params)

    def log_metrics(self, metrics, step):
        SEEN.append((step, metrics))


class Net(nn.Module):
    def __init__(self, outputs=2, dropout=0.0, activation=None):
        super().__init__()
        hidden = [nn.LazyLinear(16), nn.BatchNorm1d(16), activation or nn.ReLU(), nn.Dropout(dropout)]
        self.layers = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(16, outputs))

    def forward(self, x):
        return self.layers(x).squeeze(1)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


class Data(pl.LightningDataModule):
    """Points in float32, labelled by their quadrant's sign or with x·y. The split is random, and made at any stage."""

    def __init__(self, values=False, parts="train val test", stream=False, batch=16):
        super().__init__()
        self.values, self.stream, self.batch = values, stream, batch
        for part in parts.split():
            setattr(self, f"{part}_dataloader", lambda part=part: self.loader(part))

    def setup(self, stage):
        points = torch.from_numpy(np.random.uniform(-1, 1, (160, 2))).float()
        targets = points.prod(1) if self.values else (points.prod(1) > 0).int()
        self.parts = dict(
            zip(
                ("train", "val", "test"),
                random_split(TensorDataset(points, targets), [96, 32, 32]),
                strict=True,
            )
        )

    def loader(self, part):
        if self.stream:
            return DataLoader(Stream(self.parts[part]), self.batch)
        return DataLoader(self.parts[part], self.batch, shuffle=part == "train")


class Unlabelled(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(torch.zeros(8, 2), 4)


class Centred(nn.Linear):
    """It mixes the samples of a batch, without any BatchNorm."""

    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x):
        return super().forward(x - x.mean(0))


class Flowing(nn.Module):
    def __init__(self, integrator):
        super().__init__()
        self.integrator, self.layer = integrator, nn.Linear(2, 2)

    def forward(self, x):
        return self.integrator(lambda t, y: self.layer(y).tanh(), x, [0, 1])[-1]


class Counting(pl.Callback):
    def on_validation_epoch_end(self, trainer, module):
        self.log("val/mine", 10.0 + trainer.global_step)

    def on_test_end(self, trainer, module):
        trainer.logger.log_metrics({"told": 2.5})
