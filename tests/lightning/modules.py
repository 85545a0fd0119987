"""A researcher's LightningModules, as the tests of this folder name them in `_target_`."""

import os
import signal

import pytorch_lightning as pl
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SIGNALS = {}  # the signal that a module is to send itself, once, in each numbered step


class Decays(pl.LightningDataModule):
    """Batches are dicts, whose samples are jittered as they are loaded."""

    def __init__(self, rate=1.0):
        super().__init__()
        self.rate = rate

    def setup(self, stage):
        self.starts = torch.randn(37, 2).split([24, 7, 6])

    def loader(self, part, shuffle=False):
        def collate(starts):
            starts = torch.stack(starts) + 0.01 * shuffle * torch.randn(2)
            return {"start": starts, "end": starts * torch.tensor(-self.rate).exp(), "name": "decay"}

        return DataLoader(self.rate * self.starts[part], 6, shuffle=shuffle, collate_fn=collate)

    def train_dataloader(self):
        return self.loader(0, shuffle=True)

    def val_dataloader(self):
        return self.loader(1)

    def test_dataloader(self):
        return self.loader(2)


class Ode(pl.LightningModule):
    def __init__(self, integrator, noise=0.01, flaw=None):
        super().__init__()
        self.save_hyperparameters()
        self.integrator, self.calls = integrator, 0
        self.encoder, self.layer = nn.Linear(2, 2), nn.Linear(2, 2)
        self.register_buffer("temperature", torch.ones(()))

    def error(self, batch):
        start = self.encoder(batch["start"]) + self.hparams.noise * self.temperature * torch.randn(2)
        start = start.detach() + 0.5 * (start - start.detach()) if self.hparams.flaw == "detach" else start
        half = self.integrator(lambda t, y: 2 * self.layer(y).tanh(), start, [0, 0.2])[-1]
        end = self.integrator(lambda t, y: 2 * self.layer(y).tanh(), half, [0.2, 1])[-1]
        return (end - batch["end"]).square().mean()

    def on_train_epoch_start(self):
        self.temperature *= 0.9

    def training_step(self, batch, index):
        if self.global_step in SIGNALS:
            signal.raise_signal(SIGNALS.pop(self.global_step))
        self.calls += 1
        self.log("train/error", loss := self.error(batch))
        self.log("steps", 7.0)
        return {
            "loss": loss * torch.nan if self.hparams.flaw == "overflow" and self.global_step == 9 else loss
        }

    def validation_step(self, batch, index):
        self.log("val/fit", -self.error(batch), batch_size=len(batch["start"]))

    def test_step(self, batch, index):
        self.log("test/fit", -self.error(batch), batch_size=len(batch["start"]))


class Scheduled(Ode):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


class Adversaries(pl.LightningModule):
    """Manual optimisation with two optimisers, on a loader of its own."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = (
            nn.Linear(1, 1),
            nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1)),
        )

    def train_dataloader(self):
        return DataLoader(2 + torch.linspace(-1, 1, 12)[:, None], 4, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.generator.parameters(), 0.1), torch.optim.Adam(
            self.critic.parameters(), 0.1
        )

    def training_step(self, real):
        if self.global_step in SIGNALS:
            signal.raise_signal(SIGNALS.pop(self.global_step))
        fake = self.generator(torch.randn_like(real))
        losses = {
            "generator": lambda: -self.critic(fake).mean(),
            "critic": lambda: (self.critic(fake.detach()).sigmoid() - self.critic(real).sigmoid()).mean(),
        }
        for optimizer, (name, loss) in zip(self.optimizers(), losses.items(), strict=True):
            optimizer.zero_grad()
            self.manual_backward(value := loss())
            optimizer.step()
            self.log(name, value)


class Line(pl.LightningModule):
    """Nothing in it is random, so Lightning alone, or any number of ranks, must find the same weights."""

    def __init__(self, batch_size=12, norm=False):
        super().__init__()
        self.batch_size, self.weight = batch_size, nn.Parameter(torch.zeros(()))
        self.norm = nn.BatchNorm1d(1) if norm else None

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.arange(12.0) / 12), self.batch_size)

    def test_dataloader(self):
        return DataLoader(TensorDataset(torch.arange(5.0)), 5)

    def training_step(self, batch, index):
        if self.global_step == int(os.environ.get("STOP_AT", -1)) and self.global_rank == 1:
            signal.raise_signal(signal.SIGTERM)
        return (self.weight * batch[0] - batch[0] ** 2).square().mean()

    def test_step(self, batch, index):
        self.log("test/mean", batch[0].mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5, momentum=0.5)


class Generated(Line):
    """Its loaders draw their own data."""

    def train_dataloader(self):
        self.seen = torch.rand(12)
        return DataLoader(TensorDataset(self.seen), 12)

    def test_dataloader(self):
        return DataLoader(TensorDataset(torch.rand(12)), 12)

    def test_step(self, batch, index):
        self.log("test/seen", torch.isin(batch[0], self.seen).double().sum())


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val/loss", self.training_step(batch, index))


class Summarising(pl.LightningModule):
    """Ends its training on other weights than it validated, and has all that a run can take of a module."""

    input_columns = ("b", "a")

    def __init__(self, extra=None):
        super().__init__()
        self.weight, self.extra = nn.Parameter(torch.zeros(())), extra or {}
        self.example_input_array = torch.ones(1, 2)

    def forward(self, rows):
        return self.weight * rows[:, 0] - rows[:, 1]

    def training_step(self, batch, index):
        return (self.weight - 1).square()

    def validation_step(self, batch, index):
        self.log("val/weight", self.weight)

    def on_train_end(self):
        self.weight.data.fill_(7)

    def predict_step(self, batch, index):
        return {"value": self(batch)}

    def run_summary(self):
        return {"twice": 2 * self.weight, "drawn": Figure(), "listed": {"x": torch.arange(2)}} | self.extra
