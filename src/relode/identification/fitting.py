"""`relode.fit`: the command's fit of a series, from Python."""

import math
import os
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch
from torch import nn

from relode.folder import check_finite
from relode.identification.fitters import fitter_for
from relode.identification.keywords import (
    Keywords,
    as_config,
    checked,
    equation_text,
    ode_options,
)
from relode.identification.options import usual_test_fraction
from relode.identification.records.frames import Source, column_names, index_time, read_tables, sources_of
from relode.identification.request import Request
from relode.identification.result import Configs, FitResult
from relode.keys import resolved
from relode.models.checkpoints import versions
from relode.models.refinement import Metrics
from relode.naming import python_names
from relode.ode.own_defaults import OwnDefaults
from relode.ode.solvers import Adaptive, FixedStep
from relode.optim.options import TrainingOptions
from relode.optim.stages.progress import Progress
from relode.optim.stages.sequence import StageSequence

SECONDS_BEFORE_PROGRESS = 2.0  # a shorter fit is over before anyone wonders about it


@python_names()
def fit(
    data: Source | Sequence[Source],
    *,
    time: str | int | Sequence[str | int] | None = None,
    outputs: Sequence[str | int] | str | None = None,
    inputs: Sequence[str | int] | str | None = None,
    dt: float | None = None,
    group: str | int | Sequence[str | int] | None = None,
    where: str | None = None,
    long: Sequence[str | int] | None = None,
    timezone: str | None = None,
    hold: str | Sequence[str] | None = None,
    test_fraction: float | None = None,
    residuals: str | None = None,
    saturation: bool | None = None,
    outliers: bool | None = None,
    delay: Sequence[float] | float | None = None,
    latent: int | None = None,
    ensemble: int | None = None,
    decay: float | None = None,
    hidden: Sequence[int] | int | None = None,
    activation: str | None = None,
    neural_term: bool | None = None,
    effort: float | None = None,
    seed: int = 0,
    solver: FixedStep | Adaptive | None = None,
    max_time: float | None = None,
    progress: bool = True,
    field: nn.Module | None = None,
    equations: str | os.PathLike[str] | None = None,
) -> FitResult:
    """Fit an ODE to measurements over time, and score it by free simulation of held-out rows.

    It gives the numbers of `relode data=series`. It writes no file and changes no global state, so threads can each
    run their own. None leaves a choice to relode.

    Args:
        data: A DataFrame, a path or a glob, or a list of them with one or more records in each. It is not changed.
        time: The column or index of the times, or the two columns of the date and the time of day. A
            DatetimeIndex serves without being named.
        outputs: The measured columns; by default all other columns of numbers.
        inputs: The columns that drive the system.
        dt: The time between rows, in place of `time`.
        group: The column or columns that tell records apart.
        where: The rows whose outputs are measurements, as in 'MDV == 0 and site == "liver"'.
        long: The two columns of a long table: that which names the output, and that of its values.
        timezone: That of dates without a UTC offset, such as "Europe/Berlin".
        hold: How all inputs, or each, run between rows: "zoh", "linear" or "cubic". By default the
            column and the fit decide.
        test_fraction: The share of the data that is held out: 0.2, or with `equations` none.
        residuals: The errors that are squared: "scaled" (the default), "raw" or "log".
        saturation: False fits an output that rests at its extreme as it is.
        outliers: False keeps wild readings.
        delay: The dead time of all inputs, or of each, in the data's time unit.
        latent: The number of hidden states.
        ensemble: The number of members.
        decay: The weight decay, in scaled units.
        hidden: The widths of the network's hidden layers.
        activation: "softplus" (the default), "tanh", "relu" or "sin".
        neural_term: Whether to add a network to `field`.
        effort: How many times the usual work a fit without equations may take.
        seed: Of the networks' first weights.
        solver: By default rk4 with steps that suit the data, or for `equations` an adaptive method. Its
            `max_step` is in the data's time unit.
        max_time: Seconds after which training ends with the best model so far.
        progress: Whether a long fit shows its progress on stderr.
        field: A module of your own with forward(t, y) or forward(t, y, u). A copy is fitted.
        equations: Typed equations, as text or as a Path to a file. With them or a `field`, the result has
            `parameters`.
    """
    sources, text = sources_of(data), equation_text(equations, field)
    if test_fraction is None:
        test_fraction = usual_test_fraction(is_typed=text is not None)
    time = index_time(sources[0]) if time is None and dt is None else time
    named = {"time": time, "outputs": outputs, "inputs": inputs, "group": group, "long": long}
    keywords: Keywords = checked(
        Keywords,
        **{role: column_names(sources[0], given) for role, given in named.items()},
        dt=dt,
        where=where,
        timezone=timezone,
        hold=list(hold) if isinstance(hold, tuple) else hold,
        test_fraction=test_fraction,
        residuals=residuals,
        saturation=saturation,
        outliers=outliers,
        delay=delay,
        latent=latent,
        ensemble=ensemble,
        decay=decay,
        neural_term=neural_term,
        effort=effort,
        seed=seed,
        max_time=max_time,
    )
    ode = ode_options(field, solver, hidden, activation, is_typed=text is not None)
    wanted = [
        *keywords.time_columns,
        *keywords.group_columns,
        *(keywords.inputs or ()),
        *(keywords.outputs or ()),
    ]
    request = Request(
        tables=read_tables(sources, wanted, has_dt=dt is not None, timezone=keywords.timezone),
        text=text,
        data=keywords,
        ensemble=keywords,
        ode=ode,
        training=TrainingOptions(keywords.seed, allows_gauss_newton=ode.allows_gauss_newton),
        max_time=keywords.max_time or math.inf,
    )
    generator = torch.Generator().manual_seed(keywords.seed)
    with torch.inference_mode(False), torch.enable_grad(), OwnDefaults(torch.float64, generator):
        fitter = fitter_for(request)
        sequence = StageSequence(fitter, seed=generator.manual_seed)
        _train(sequence, request.max_time, progress)
        metrics: Metrics = {"status": "finished"} | {f"versions/{name}": x for name, x in versions().items()}
        metrics |= {"data/hash": fitter.data_hash} | sequence.results(fitter.score)
    check_finite(metrics, "The model was fitted, but")
    paths = [str(Path(x).expanduser().absolute()) for x in sources if not hasattr(x, "columns")]
    config = as_config(keywords, ode, paths)
    configs = Configs(typed=config, resolved=resolved(config, fitter.settings() | sequence.settings()))
    return FitResult(fitter.model, fitter.findings, metrics, fitter.notes, configs)


def _train(sequence: StageSequence, max_time: float, shows_progress: bool) -> None:
    with closing(Progress(sys.stderr, shows_progress, SECONDS_BEFORE_PROGRESS)) as progress:
        while run := sequence.run:
            run.advance(sequence.step)
            sequence.step += 1
            progress.show_stage(run)
            if is_late := sequence.seconds >= max_time:
                sequence.problem.notes.append(
                    f"Training was cut short by max_time, after {sequence.step} step(s)."
                )
            sequence.move_on(give_up=is_late)
