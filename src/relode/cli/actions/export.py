"""action=export: a saved model as an ONNX file or a torch.export program, checked before it is put in place."""

import inspect
import io
import json
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from relode.cli.actions.export_formats import Names, Tensors, as_tensors, write_onnx, write_program
from relode.cli.actions.predict import check_output
from relode.cli.config.reading import parse_settings
from relode.cli.config.settings import Settings
from relode.cli.terminal import show_notes
from relode.errors import InputError, RelodeError
from relode.identification.model import FittedModel
from relode.identification.step import Step
from relode.models.base import Model
from relode.models.checkpoints import UNWRAPPED, read_model
from relode.models.own import SelfTraining
from relode.models.predictors import ImagePredictor, Predictor, TablePredictor
from relode.models.relu import ReluNet
from relode.ode.solvers import FixedStep
from relode.relu.measure import sample
from relode.storage import write_bytes

# Graphs are unrolled, and tracing takes some hundredths of a second for each evaluation of a field.
MOST_EVALUATIONS = 4096
# How far the file's outputs may be from the model's, relative to their size.
AGREEMENT = {torch.float64: 1e-10, torch.float32: 1e-3}


def export(settings: Settings) -> None:
    output = Path(settings.output or "").expanduser()
    write = {".onnx": write_onnx, ".pt2": write_program}.get(output.suffix.lower())
    if write is None:
        raise InputError(
            "action=export needs output=FILE.onnx for ONNX, or output=FILE.pt2 for torch.export."
        )
    if write is write_onnx and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("ONNX needs an optional extra: pip install 'relode[onnx]'. Or use output=FILE.pt2.")
    if output.is_dir():
        raise InputError(f"output={output} is a folder. Name a file.")
    saved, config = read_model(str(settings.run), settings.trust)
    model, run = _exportable(saved), Path(str(settings.run)).expanduser()
    sources = [*(parse_settings(config).data.path or ()), *[run] * run.is_file()]
    check_output(output, [Path(source) for source in sources])

    notes, probes = [], _all_probes(model)
    with torch.no_grad():
        expected = as_tensors(model(*probes))
    if write is write_onnx and isinstance(model, ImagePredictor) and probes[0].dtype == torch.float64:
        notes.append("The file is in float32, since onnxruntime has no convolution in float64.")
        model, probes = model.float(), (probes[0].float(),)
    description, dtype = (
        model.description() if isinstance(model, Step) else _description(model),
        probes[0].dtype,
    )
    try:
        with _quiet():
            examples = tuple(probe.clone() for probe in _rows(probes, slice(3)))
            names = _names(model, len(probes), len(expected))
            content, loaded = write(model.requires_grad_(False), examples, names, json.dumps(description))
            parts = (loaded(*_rows(probes, rows)) for rows in (slice(1), slice(1, None)))
            found = [*map(torch.cat, zip(*parts, strict=True))]
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:160].rstrip(". ")
        raise RelodeError(
            f"The model cannot be exported as {output.suffix}: {type(error).__name__}: {cause}. "
            "A field of your own must not branch on values, and needs operators that the format has."
        ) from None
    difference = torch.tensor([*map(_difference, found, expected)]).max().item()
    if not difference <= AGREEMENT[dtype]:
        raise RelodeError(
            f"The exported model differs from the run's by {difference:.1e} of the outputs' size, so nothing "
            "was written. Try the other format, or use relode.load."
        )
    write_bytes(output, content)
    shapes = [f"(batch, {', '.join(map(str, values.shape[1:]))})" for values in (*probes, *found)]
    meaning, kind = "logits" if description.get("classes") else "values", str(dtype).removeprefix("torch.")
    if isinstance(model, Step):
        notes += model.usage(kind, shapes)
    elif saved.kind == "lightning":
        sizes = [
            "a scalar" if not probe.ndim else shape for probe, shape in zip(probes, shapes, strict=False)
        ]
        inputs = " and ".join(f"{name}, {size}," for name, size in zip(names.inputs, sizes, strict=True))
        notes.append(f"It maps {kind} inputs {inputs} to {' and '.join(shapes[len(probes) :])}.")
    else:
        notes.append(f"It maps {kind} inputs {shapes[0]} to {meaning} {shapes[1]}.")
    if isinstance(model, ReluNet):
        notes.append(f"Outside the interval {list(model.interval)} it gives NaN.")
    notes.append(
        f"Loaded again, it is within {difference:.1e} of the run's model, relative to the outputs' size."
    )
    show_notes(notes)
    print(f"The model is in {output}")


def _exportable(model: Model) -> Any:
    if isinstance(model, ReluNet):
        return model
    if isinstance(model, FittedModel):
        _check_evaluations((step := model.step()).evaluations)
        return step
    if isinstance(model, SelfTraining) and model.network.example_input_array is not None:
        if model.integrator:
            model.integrator.backend = "torch"
        return model.network
    if isinstance(model, SelfTraining) and hasattr(model.network, "input_columns"):
        raise InputError(
            f"A {type(model.network).__name__} has no example_input_array, and so no graph to export. Use "
            "action=predict, or relode.load in Python."
        )
    if model.kind in UNWRAPPED:
        raise InputError(
            "This model of your own takes batches, and has no known inputs. Export what relode.load returns, or give "
            "a LightningModule an example_input_array."
        )
    if not isinstance(model, Predictor):
        raise InputError(
            f"This {model.kind} model takes its steps from the times of each input, so it has no fixed graph to "
            "export. Use action=predict, or relode.load in Python."
        )
    if model.integrator is None:
        return model
    solver = model.integrator.solver
    if not isinstance(solver, FixedStep):
        raise InputError(
            f"solver={solver.method} chooses its steps as it runs, so it has no fixed graph to export. "
            "Train with a fixed-step solver, such as solver=rk4."
        )
    if not model.is_own:
        steps = max(solver.steps, math.ceil(model.layout["horizon"] / (solver.max_step or math.inf)))
        _check_evaluations(steps * solver.tableau.stages * len(model.layout["widths"]))
    model.integrator.backend = "torch"
    return model


def _check_evaluations(count: int) -> None:
    if count > MOST_EVALUATIONS:
        raise InputError(
            f"The graph would hold {count:,} evaluations of the field, past the limit of {MOST_EVALUATIONS:,}. "
            "Train with fewer solver.steps."
        )


def _all_probes(model: Any) -> Tensors:
    """A LightningModule's example is repeated up to a size that the exporter does not take for a constant."""
    if isinstance(model, Step):
        return model.probes()
    if isinstance(model, ReluNet | Predictor):
        return (_probes(model),)
    examples, like = as_tensors(model.example_input_array), next(model.parameters())
    if not all(isinstance(example, Tensor) for example in examples):
        raise InputError("For action=export, example_input_array must be a tensor or a tuple of tensors.")
    cast = [example.to(like) if example.is_floating_point() else example for example in examples]
    return tuple(torch.cat([example] * 4) if example.ndim else example for example in cast)


def _rows(probes: Tensors, rows: slice) -> Tensors:
    """A scalar is the same for all."""
    return tuple(probe[rows] if probe.ndim else probe for probe in probes)


def _names(model: Any, inputs: int, outputs: int) -> Names:
    """A LightningModule's inputs are called as the parameters of its `forward`."""
    if isinstance(model, Step):
        return Names(inputs=["state", "input", "dt"], outputs=["next_state", "output"])
    results = ["output"] if outputs == 1 else [f"output{number + 1}" for number in range(outputs)]
    if isinstance(model, ReluNet | Predictor):
        return Names(inputs=["input"], outputs=results)
    return Names(inputs=list(inspect.signature(model.forward).parameters)[:inputs], outputs=results)


def _probes(model: ReluNet | Predictor) -> Tensor:
    """Inputs like the training data, and those that take another route: missing, unknown, or at an end."""
    generator, like = torch.Generator().manual_seed(0), next(model.parameters())
    if isinstance(model, ReluNet):
        return torch.tensor(sample(model.interval, 256))[:, None].to(like)
    if isinstance(model, ImagePredictor):
        noise = torch.randn(5, model.channels, *model.size, generator=generator, dtype=like.dtype)
        return model.mean[:, None, None] + model.deviation[:, None, None] * noise
    assert isinstance(model, TablePredictor)
    rows, columns, scalings = 256, [], zip(model.mean, model.deviation, strict=True)
    for name in model.inputs:
        if name in model.categories:
            columns.append(
                torch.randint(len(model.categories[name]) + 1, (rows,), generator=generator).to(like)
            )
        else:
            mean, deviation = next(scalings)
            columns.append(mean + deviation * like.new_empty(rows).uniform_(-1, 1, generator=generator))
    probes = torch.stack(columns, 1)
    return probes.masked_fill(torch.rand(probes.shape, generator=generator) < 0.1, math.nan)


def _description(model: Any) -> dict[str, Any]:
    """What a user of the file must know, stored in it as JSON."""
    names = ("interval", "inputs", "categories", "dates", "targets", "classes", "states", "controls")
    known = {name: getattr(model, name, None) for name in names}
    return {name: value for name, value in known.items() if isinstance(value, list | tuple | dict) and value}


def _difference(found: Tensor, expected: Tensor) -> float:
    """The largest in any output, as a share of that output's size. NaN if the file gave one."""
    if found.shape != expected.shape:
        return math.inf
    misses, sizes = (
        values.abs().reshape(*expected.shape[:2], -1).movedim(1, 0).flatten(1).amax(1)
        for values in (found - expected, expected)
    )
    return (misses / torch.where(sizes > 0, sizes, 1)).max().item()


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters print, log and warn about their own workings."""
    before, sink = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(before)
