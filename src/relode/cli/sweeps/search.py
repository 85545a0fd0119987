"""A search with Hydra's Optuna sweeper. Trial n of the study is job n of the sweep."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna
from hydra.core.utils import JobReturn
from omegaconf import DictConfig
from optuna.trial import TrialState

from relode.cli.composing import swept
from relode.cli.config.ranking import is_maximised
from relode.cli.internals import check_searchable
from relode.cli.reporting.runs import is_number
from relode.cli.sweeps.plan import Plan
from relode.errors import InputError, suggest
from relode.folder import read_overrides


def check_search(config: DictConfig, overrides: list[str]) -> None:
    if config.hydra.sweeper.n_jobs < 1:
        raise InputError("hydra.sweeper.n_jobs is the number of trials drawn at once. Make it 1 or more.")
    for override in overrides:
        try:
            check_searchable(override)
        except (ValueError, NotImplementedError, AssertionError) as error:
            raise InputError(f"Cannot search over {override}. {error}") from None
    if not config.metric:
        raise InputError(
            "A search needs a metric to go by. Name one, such as metric=val/rmse or val/accuracy."
        )
    if str(config.hydra.sweeper.direction).rpartition(".")[2] not in ("None", "minimize", "maximize"):
        raise InputError("hydra.sweeper.direction must be minimize, maximize, or null to follow the metric.")


class Search:
    """Stands between the sweeper and its launcher, where it turns each job's metrics into its trial's value."""

    def __init__(self, config: DictConfig, folder: Path, plan: Plan) -> None:
        """Opens the study, and completes the sweeper's settings in `config`."""
        self.metric, self.folder, options = str(config.metric), folder, config.hydra.sweeper
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.plan, given = plan, getattr(options.direction, "name", options.direction)
        by_mode = "maximize" if is_maximised(self.metric, config.metric_mode) else "minimize"
        if given and config.metric_mode and given != by_mode:
            raise InputError(f"hydra.sweeper.direction={given} contradicts metric_mode={config.metric_mode}.")
        self.direction = options.direction = given or by_mode
        self.is_own = not options.storage
        options.storage = options.storage or f"sqlite:///{folder / 'study.db'}"
        try:
            self.study = optuna.create_study(
                options.storage, study_name=options.study_name, direction=self.direction, load_if_exists=True
            )
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"Cannot open the study in hydra.sweeper.storage: {cause}") from None
        options.study_name = self.study.study_name
        goal = f"{self.study.direction.name.lower()} {self.study.user_attrs.get('metric', self.metric)}"
        if goal != f"{self.direction} {self.metric}":
            raise InputError(f"The study was begun to {goal}. Keep to that, or search in another folder.")
        self.earlier, self.wanted, self.launched = len(self.study.trials), options.n_trials, 0
        if not self.earlier and not self.wanted:
            raise InputError("A new study needs a trial. Make hydra.sweeper.n_trials 1 or more.")
        if "seed" in options.sampler:
            seed = config.seed if options.sampler.seed is None else options.sampler.seed
            options.sampler.seed = seed + self.earlier  # or else it would draw the earlier trials again
        self.keys = {override.partition("=")[0] for override in swept(config)}
        self.launcher: Any = None

    def join(self, sweeper: Any, flags: list[str]) -> None:
        """Take the launcher's place, and finish the trials that an earlier command left running."""
        self.launcher, sweeper.sweeper.launcher = sweeper.sweeper.launcher, self
        for trial in self.study.get_trials(states=(TrialState.RUNNING,)):
            if (begun := read_overrides(self.folder / str(trial.number))) is not None:
                overrides = begun[len(flags) :]
            elif self.is_own and (drawn := trial.params | trial.user_attrs).keys() >= self.keys:
                overrides = self.plan.job([f"{key}={value}" for key, value in drawn.items()])
            else:
                continue  # It was never wholly drawn, or another command is at work on it.
            (result,) = self.launcher.launch([overrides], initial_job_idx=trial.number)
            self.study.tell(trial.number, self._value(result.return_value))

    def launch(self, overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        self.launched += len(overrides)
        results = self.launcher.launch(
            [self.plan.job(trial) for trial in overrides], initial_job_idx=self.earlier + initial_job_idx
        )
        for result in results:
            result.return_value = self._value(result.return_value)
        return results

    def _value(self, metrics: dict[str, Any]) -> float:
        """Optuna gives up at an error or a NaN, so a failed job gets the worst value instead."""
        if metrics["status"] != "finished":
            return math.inf if self.direction == "minimize" else -math.inf
        if not is_number(metrics.get(self.metric)):
            names = [key for key, value in metrics.items() if is_number(value)]
            known = [key for key in names if key.startswith("val/")] or names
            raise InputError(f"These runs have no metric '{self.metric}'. {suggest(self.metric, known)}")
        if "metric" not in self.study.user_attrs:
            self.study.set_user_attr("metric", self.metric)
        return float(metrics[self.metric])
