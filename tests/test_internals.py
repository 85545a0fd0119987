"""The libraries' private names. A failure here means that one has moved: mend the internals.py that the test imports."""

import argparse
import re
from pathlib import Path
from types import SimpleNamespace

import numba
import pytest
import torch
from pytorch_lightning import LightningModule, Trainer
from torch import nn

import relode
from relode.cli import internals as of_hydra
from relode.compiler import internals as of_torch
from relode.ode.cpu import internals as of_numba
from relode.ode.torchdiffeq import internals as of_torchdiffeq
from relode.training import internals as of_lightning

PRIVATE = re.compile(
    r"\b(hydra|hydra_plugins|torch|torchdiffeq)(\.\w+)*\._[a-zA-Z]|numba\.core(?! import event)|\.fit_loop"
)


def test_private_names_stay_in_the_files_for_them():
    sources = [path for path in Path(relode.__file__).parent.rglob("*.py") if path.name != "internals.py"]
    texts = {path: path.read_text(encoding="utf-8").replace('"torch._dynamo"', "") for path in sources}
    assert not [(path.name, found[0]) for path, text in texts.items() if (found := PRIVATE.search(text))]


def test_hydra_parses_flags_and_argparse_is_left_as_it_was():
    with of_hydra.unchecked_help():
        flags = of_hydra.get_args_parser().parse_args(["-m", "--config-dir=own", "seed=0,1"])
    assert (flags.multirun, flags.config_dir, flags.overrides) == (True, "own", ["seed=0,1"])
    assert "_check_help" not in vars(argparse.ArgumentParser)


def test_hydra_loads_a_config_and_calls_back(tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 0")
    loader = of_hydra.ConfigLoaderImpl(of_hydra.create_config_search_path(str(tmp_path)))
    assert of_hydra.Hydra("relode", loader).config_loader is loader
    assert {"load_configuration", "load_sweep_config"} <= vars(of_hydra.ConfigLoaderImpl).keys()
    assert {"on_multirun_start", "on_multirun_end"} <= vars(of_hydra.Callbacks).keys()


def test_optunas_sweeper_checks_an_override():
    of_hydra.check_searchable("optimizer.lr=interval(0,1)")
    with pytest.raises(ValueError, match="low"):
        of_hydra.check_searchable("optimizer.lr=interval(1,0)")


def test_numba_compiles_a_part_into_a_kernel_that_is_wrapped_and_cached():
    overridden = {name for name in vars(of_numba._Unfinished) if not name.startswith(("__", "_abc"))}
    assert overridden <= set(dir(of_numba.JITCodeLibrary))

    def wrapper(load_or_compile, signature):
        compiled.append(signature)
        return load_or_compile(signature)

    compiled, saved = [], {}
    files = SimpleNamespace(load=saved.get, save=saved.__setitem__)
    kernel = numba.njit(double_and_one, **of_numba.NO_REFERENCE_COUNTS)
    of_numba.define_part(double, inline=False)
    of_numba.use_cache(kernel, of_numba.Cache(double_and_one, files=lambda *_: files), wrapper)
    assert [kernel(3), kernel(4), compiled, len(saved)] == [7, 9, [(numba.int64,)], 1]


def double(x):
    return 2 * x


def double_and_one(x):
    return double(x) + 1


@pytest.mark.filterwarnings("ignore")
def test_lightning_goes_on_from_a_place_and_takes_its_least_steps(tmp_path):
    class Stopping(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = nn.Parameter(torch.ones(())), []

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def on_fit_start(self):
            of_lightning.set_place(self.trainer, epoch=2, step=7, steps_in_epoch=1, accumulate=1)
            of_lightning.set_min_steps(self.trainer, 10)

        def training_step(self, batch, index):
            self.seen.append((self.current_epoch, index, self.global_step))
            self.trainer.should_stop = True
            return self.weight * batch

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", max_epochs=9, **quiet).fit(module := Stopping(), [1.0, 2.0, 3.0])
    assert module.seen == [(2, 1, 7), (2, 2, 8), (3, 0, 9)]


@pytest.mark.filterwarnings("ignore")
def test_lightning_lets_an_epochs_first_batches_be_skipped(tmp_path):
    class Skipping(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = nn.Parameter(torch.ones(())), []

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def on_train_start(self):
            of_lightning.set_counters(self.trainer, of_lightning.Counters(1, 5, 5, 5))
            of_lightning.set_max_epochs(self.trainer, 2)
            of_lightning.before_each_fetch(self.trainer, lambda: of_lightning.skip_batches(self.trainer, 2))

        def training_step(self, batch, index):
            self.seen.append((batch, index, self.global_step))
            return self.weight * batch

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    (trainer := Trainer(accelerator="cpu", max_epochs=9, **quiet)).fit(module := Skipping(), [1.0, 2.0, 3.0])
    assert module.seen == [(3.0, 2, 5)]
    assert (of_lightning.counters(trainer), of_lightning.batches_in_epoch(trainer)) == ((2, 6, 6, 6), 3)
    assert of_lightning.checkpoint_of(trainer, weights_only=False)["global_step"] == 6
    of_lightning.set_root_folder(trainer, tmp_path)
    assert trainer.default_root_dir == str(tmp_path)


def test_pytorch_tells_old_tensors_from_new():
    leaf = torch.ones(2, requires_grad=True)
    old, mark, new = 2 * leaf, of_torch.next_node_number(), 3 * leaf
    assert [of_torch.is_older(tensor, mark) for tensor in (leaf, old, new)] == [True, True, False]
    assert [of_torch.was_written(tensor) for tensor in (old, new.add_(1))] == [False, True]


def test_pytorch_tells_when_tensors_are_stand_ins():
    def note(x):
        seen.append((of_torch.is_traced(), of_torch.has_storage(x)))
        return x

    seen = []
    torch.vmap(note)(note(torch.ones(2)))
    assert seen == [(False, True), (True, False)]


def test_pytorch_shows_a_modules_hooks_and_lends_it_parameters():
    layer, other = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    with layer.register_forward_hook(print), layer.weight.register_hook(print):
        assert of_torch.has_hooks(layer)
        assert list(of_torch.gradient_hooks(layer.weight).values()) == [print]
    assert not of_torch.has_hooks(layer)
    with of_torch.with_parameters(layer, {"weight": other}):
        assert of_torch.registries(layer)[0]["weight"] is other
    assert layer.weight is not other


def test_torchdiffeq_finds_the_parameters_of_a_replica():
    replica = nn.Linear(1, 1)._replicate_for_data_parallel()
    replica.weight = 2 * torch.ones(1, 1, requires_grad=True)
    assert of_torchdiffeq.adjoint_parameters(replica) == (replica.weight,)
