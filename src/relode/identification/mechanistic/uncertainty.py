"""The covariance of the estimates, in their coordinates."""

import numpy as np
from scipy.special import stdtrit

from relode.identification.mechanistic.noise import Cells, Noise, noise_of
from relode.identification.mechanistic.simulator import Simulator
from relode.optim.least_squares.blocks import Inverse, vecdot

# Two ridges, as shares of the diagonal. A variance that depends on which is added is not set by the data.
FINE, COARSE, UNSETTLED = 1e-13, 1e-11, 1.5
HOPELESS = 1e6  # a standard error, in coordinates, that says nothing at all
# Residuals below this share of the data's size are the solver's errors, and have no statistics.
EXACT = 1e-7
NOTABLE = 1.1  # an error that is too small by less than this factor still covers 92 %


def measured_cells(simulator: Simulator, observed: np.ndarray) -> Cells:
    rows = simulator.rows
    row, output = np.nonzero(~np.isnan(rows.targets))
    record = np.searchsorted(rows.lasts, row, "right")
    order = np.lexsort((row, output, record))
    row, output = row[order], output[order]
    values, derivatives = observed[row, output, 0], observed[row, output, 1:]
    if rows.is_log:
        values, derivatives = np.log(values), derivatives / values[:, None]
    weights, edges = rows.weights[output], np.searchsorted(record, np.arange(len(rows.lasts) + 1))
    return Cells(
        weights * (values - rows.targets[row, output]), weights[:, None] * derivatives, output, edges
    )


class Uncertainty:
    """Arrays have a first axis for the records. `classical` is σ²(JᵀJ)⁻¹; `covariance` allows for the `noise`."""

    def __init__(self, simulator: Simulator, observed: np.ndarray) -> None:
        self.cells = cells = measured_cells(simulator, observed)
        shared, is_named, rows = simulator.compiled.shared, simulator.coordinates.is_named, simulator.rows
        matrices = cells.products(cells.jacobian, cells.jacobian)
        prior = np.diag(simulator.decay * ~is_named) / len(matrices)
        self.inverse = Inverse(matrices + prior, shared, FINE)
        fine, coarse = self.inverse.blocks(), Inverse(matrices + prior, shared, COARSE).blocks()
        leverages = np.concatenate(
            [
                vecdot(own @ block, own)
                for own, block in zip(np.split(cells.jacobian, cells.edges[1:-1]), coarse, strict=True)
            ]
        ).clip(0, 1)
        # A network's weights count by what they can absorb.
        count = shared + len(matrices) * (len(is_named) - shared)
        self.unknowns = count if is_named.all() else float(leverages.sum())
        self.squares, self.freedom = float(cells.residuals @ cells.residuals), len(leverages) - self.unknowns
        self.variance = self.squares / self.freedom if self.freedom > 0 else np.nan
        self.quantile = float(stdtrit(self.freedom, 0.975))
        self.classical = self.covariance = self.variance * fine
        errors = self.errors(self.classical)
        self.is_determined = (self.errors(fine) < UNSETTLED * self.errors(coarse)) & (errors < HOPELESS)
        size = np.nanmean((rows.weights * (1 if rows.is_log else rows.targets)) ** 2)
        self.is_exact = self.squares <= EXACT**2 * size * len(leverages)
        self.noise = Noise(np.full(len(rows.weights), self.variance))
        if self.freedom > 0 and not self.is_exact:
            self.noise = noise_of(cells, shared, leverages, len(rows.weights), prior)
        self.widening, self.is_widened = np.ones_like(errors), False
        if self.noise.middle is not None:
            robust = Inverse(matrices + prior, shared, COARSE).sandwich(
                self.noise.middle + self.variance * prior
            )
            # What the data leave free has no part in the middle, and must stay uncertain.
            self.covariance = robust + self.variance * (fine - coarse)
            ratios = self.errors(self.covariance) / np.where(self.is_determined, errors, np.inf)
            self.is_widened = self.noise.memory is not None or bool(ratios.max() > NOTABLE)
            self.widening = np.maximum(ratios, 1) if self.is_widened else self.widening

    @staticmethod
    def errors(covariance: np.ndarray) -> np.ndarray:
        return np.sqrt(np.abs(np.einsum("rii->ri", covariance)))

    def correlations(self) -> np.ndarray:
        """The mean over the records."""
        errors = np.maximum(self.errors(covariance := self.inverse.blocks()), 1e-150)
        return (covariance / errors[:, None] / errors[:, :, None]).mean(0).clip(-1, 1)
