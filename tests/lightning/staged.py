"""Modules and data modules that do their work in Lightning's later hooks, or in unusual ways."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, StepLR
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split

LOADED = {}  # the samples of each part, as its latest loader has them
RATES = []  # of each step
FAULTS = set()  # the steps at which a module is to fail


def pairs(count, scale=1.0):
    x = torch.randn(count, 2)
    return TensorDataset(scale * x, x[:, :1])


def fixed():
    x = torch.arange(64.0).reshape(32, 2) / 64
    return TensorDataset(x, x[:, :1])


class Parts(pl.LightningDataModule):
    def __init__(self, way="generated"):
        super().__init__()
        self.way, self.sets = way, {}

    def setup(self, stage):
        getattr(self, self.way)(stage)

    def generated(self, stage):
        self.law = torch.rand(())
        if stage == "fit":
            self.train, self.val = pairs(16), pairs(16)
            LOADED["law"] = self.law
        if stage == "test":
            self.test = pairs(16, scale=2.0)
            assert self.law == LOADED["law"]

    def generated_alike(self, stage):
        drawn = pairs(16)
        if stage == "fit":
            self.train, self.val = drawn, pairs(16)
        if stage == "test":
            self.test = drawn

    def split(self, stage):
        self.train, self.val, self.test = random_split(fixed(), [16, 8, 8])

    def split_after_a_look(self, stage):
        self.is_fitting = stage == "fit"
        self.split(stage)

    def split_in_each_stage(self, stage):
        if stage == "fit":
            self.train, self.val, _ = random_split(fixed(), [16, 8, 8])
        if stage == "test":
            *_, self.test = random_split(fixed(), [16, 8, 8])

    def split_and_generated(self, stage):
        if stage == "fit":
            self.train, self.val, _ = random_split(fixed(), [16, 8, 8])
            self.train += pairs(16)
        if stage == "test":
            self.test = random_split(fixed(), [16, 8, 8])[2] + pairs(16)

    def loader(self, part):
        LOADED[part] = torch.stack([x for x, _ in getattr(self, part)])
        return DataLoader(getattr(self, part), 4)

    def train_dataloader(self):
        return self.loader("train")

    def val_dataloader(self):
        return self.loader("val")

    def test_dataloader(self):
        return self.loader("test")


class Late(pl.LightningModule):
    """Its layers are built anew at every stage. It logs under one key wherever it is."""

    def __init__(self, integrator, hook="setup", norm=False):
        super().__init__()
        self.integrator, self.hook, self.norm = integrator, hook, norm

    def setup(self, stage):
        self.build("setup")

    def configure_model(self):
        self.build("configure_model")

    def build(self, hook):
        if hook == self.hook:
            self.net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2) if self.norm else nn.Identity())

    def loss(self, x):
        return self.integrator(lambda t, y: self.net(y) + y, x, [0, 1])[-1].square().mean()

    def training_step(self, batch, index):
        if self.global_step in FAULTS:
            raise ZeroDivisionError
        RATES.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        return self.loss(batch[0])

    def validation_step(self, batch, index):
        self.log("loss", self.loss(batch[0]))

    def test_step(self, batch, index):
        self.log_dict({"count": 1.0, "loss": self.loss(batch[0])})


class Annealed(Late):
    def __init__(self, integrator, cycle=False):
        super().__init__(integrator)
        self.cycle = cycle

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        if not self.cycle:
            return [optimizer], [CosineAnnealingLR(optimizer, self.trainer.max_epochs)]
        scheduler = OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Late):
    """It backpropagates by itself, steps two optimisers, and their schedulers at the end of an epoch."""

    def __init__(self, integrator):
        super().__init__(integrator)
        self.automatic_optimization, self.offset = False, nn.Parameter(torch.ones(2))

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(weights, 0.1) for weights in (self.net.parameters(), [self.offset])]
        return optimizers, [StepLR(optimizer, 1, 0.5) for optimizer in optimizers]

    def training_step(self, batch, index):
        solved = self.loss(batch[0])
        losses = solved, (30 * self.offset * solved.detach()).sin().sum()
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        self.log("train/loss", solved)

    def on_train_epoch_end(self):
        self.offset.data *= 0.9
        for scheduler in self.lr_schedulers():
            scheduler.step()


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield [torch.randn(4, 2)]


class Endless(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Stream(), batch_size=None)


class Single(Late):
    def training_step(self, batch, index):
        return self.net(batch[0].float()).sum()
