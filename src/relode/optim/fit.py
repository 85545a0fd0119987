"""The objective of supervised learning: a criterion on a network's outputs, plus a penalty."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from relode import limits
from relode.optim.criteria import Criterion, SquaredError
from relode.optim.least_squares.rows import linearised
from relode.optim.least_squares.systems import Dual, Iterative, Primal
from relode.optim.objective import Batch, Linearisation, Objective, flatten, trainable, unflatten
from relode.optim.penalty import Penalty

# The largest matrix that is factorised, and the entries of the Jacobian that are formed at once.
LARGEST_SIDE = 4096
BLOCK = 2**21


class Fit(Objective):
    """criterion(network(inputs), targets) + penalty, on all samples or on minibatches of `batch_size`."""

    def __init__(
        self,
        network: nn.Module,
        inputs: Tensor,
        targets: Tensor,
        criterion: Criterion | None = None,
        penalty: Penalty | None = None,
        *,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.network, self.criterion = network, criterion or SquaredError()
        self.penalty = penalty or Penalty(network)
        self.all_inputs, self.all_targets = self.inputs, self.targets = inputs, targets
        self.batches = self._parts = -(-len(inputs) // (batch_size or len(inputs)))
        self.seed = seed
        self._order: tuple[int, list[np.ndarray]] = (-1, [])
        # With several processes: the sum of their `share`s, which gives the loss wherever a gradient is wanted.
        self.parallel: Callable[[Fit], Tensor] | None = None

    def batch(self, index: int) -> Batch:
        if self._parts == 1:
            return self.all_inputs, self.all_targets
        epoch, part = divmod(index, self._parts)
        if self._order[0] != epoch:
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.all_inputs))
            self._order = (epoch, np.array_split(order, self._parts))
        chosen = torch.from_numpy(self._order[1][part])
        return self.all_inputs[chosen], self.all_targets[chosen]

    def use(self, batch: Batch) -> None:
        self.inputs, self.targets = batch

    def loss(self) -> Tensor:
        if self.parallel and torch.is_grad_enabled():
            return self.parallel(self)
        loss = self.mean_loss(self.inputs, self.targets)
        return loss + self.penalty.value() if self.penalty.active else loss

    def mean_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Over these samples, without the penalty."""
        return self.criterion(self.network(inputs), targets)

    def share(self, rank: int, size: int) -> Tensor:
        """One of `size` terms whose sum is the loss: every `size`-th sample's, and for rank 0 the penalty."""
        inputs, targets = self.inputs[rank::size], self.targets[rank::size]
        loss = trainable(self)[0].new_zeros(()) + (
            self.penalty.value() if self.penalty.active and rank == 0 else 0
        )
        if len(inputs):
            loss = loss + self.mean_loss(inputs, targets) * (len(inputs) / len(self.inputs))
        return loss

    def linearise(self) -> Linearisation:
        """Factorise the smaller side of the Jacobian while that fits, and otherwise iterate."""
        with torch.no_grad():
            outputs = self.network(self.inputs)
            loss = float(self.criterion(outputs, self.targets) + self.penalty.value())
            basis, residuals = self._whitened(outputs)
        rows, columns = residuals.numel(), sum(map(torch.numel, trainable(self)))
        if outputs.ndim == 2 and columns <= min(rows, LARGEST_SIDE):
            return Primal(loss, self._blocks(basis, residuals, columns), self.penalty)
        if outputs.ndim == 2 and rows <= LARGEST_SIDE and rows * columns <= limits.JACOBIAN:
            return Dual(loss, self._blocks(basis, residuals, columns), self.penalty)
        return self._iterative(loss, basis, residuals)

    def _whitened(self, outputs: Tensor) -> tuple[Tensor | None, Tensor]:
        """With every pixel as a sample of its own."""
        targets = self.targets.flatten() if outputs.ndim > 2 else self.targets
        return self.criterion.whitened(outputs.movedim(1, -1).flatten(0, -2), targets)

    def _blocks(
        self, basis: Tensor | None, residuals: Tensor, columns: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        scale, count = self.targets.numel() ** -0.5, residuals.shape[1]
        if basis is None:
            basis = torch.eye(count).to(residuals).expand(len(residuals), -1, -1)
        size = max(BLOCK // columns, 32)
        for inputs, own_basis, own in zip(
            *(x.split(size) for x in (self.inputs, basis, residuals)), strict=True
        ):
            _, pull = linearised(self.network, inputs)
            for row in range(count):
                yield torch.cat(pull(scale * own_basis[:, row])[1], 1), scale * own[:, row]

    def _iterative(self, loss: float, basis: Tensor | None, residuals: Tensor) -> Iterative:
        weights = {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}

        def evaluate(*values: Tensor) -> Tensor:
            outputs = torch.func.functional_call(
                self.network, dict(zip(weights, values, strict=True)), self.inputs
            )
            return outputs.movedim(1, -1).flatten(0, -2)

        # Trial steps overwrite the parameters, so the products are taken at a copy.
        point = tuple(weight.detach().clone().requires_grad_() for weight in weights.values())
        with torch.enable_grad():
            outputs = evaluate(*point)

        def pull(rows: Tensor) -> Tensor:
            cotangent = rows if basis is None else torch.einsum("nmk,nm->nk", basis, rows)
            found = torch.autograd.grad(outputs, point, cotangent, retain_graph=True, materialize_grads=True)
            return flatten(found) / self.targets.numel()

        @torch.no_grad()
        def product(vector: Tensor) -> Tensor:
            change = torch.func.jvp(evaluate, point, tuple(unflatten(vector, point)))[1]
            return pull(change if basis is None else torch.einsum("nmk,nk->nm", basis, change))

        return Iterative(loss, pull(residuals), product, self.penalty)
