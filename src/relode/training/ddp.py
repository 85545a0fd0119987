"""Data-parallel training of a task's stages. Every rank takes the same steps, on the sum of all ranks' gradients."""

import math

import torch
from torch import Tensor, distributed, nn

from relode.errors import InputError, SolveError
from relode.ode.integrator import Integrator, uncounted
from relode.ode.solvers import FixedStep
from relode.optim.fit import Fit
from relode.optim.objective import flatten, trainable
from relode.training.ranks import StartedDDP, batch_statistics

MOST_ROUNDING = 1e-4  # the relative change of an output that rounding can explain, in float32 too


def check_independent(network: nn.Module, inputs: Tensor, integrator: Integrator | None) -> None:
    """A rank sees only its share of a batch, so no sample's output may depend on the others in it."""
    remedy = "Use one device, or a layer such as GroupNorm or LayerNorm that treats each sample alone."
    if layer := batch_statistics(network):
        raise InputError(f"The model's {layer} would see only one rank's share of each batch. {remedy}")
    outputs = []
    for batch in (inputs, inputs[:1].expand_as(inputs)):
        # Adaptive steps depend on the whole batch, though only within their tolerance.
        with torch.no_grad(), torch.random.fork_rng([]), uncounted(integrator, solver=FixedStep("rk4", 4)):
            outputs.append(network(batch.clone())[0])
    if (outputs[0] - outputs[1]).norm() > MOST_ROUNDING * outputs[0].norm():
        raise InputError(
            f"The model's output for a sample depends on the rest of its batch, as with BatchNorm, and each rank "
            f"sees only a share of that. {remedy}"
        )


class DataParallel(StartedDDP):
    """Lightning's DDP, with one reduction of the loss and the gradient in place of its hooks on one module.

    Each stage trains another module, a line search needs the loss of all samples, and a solve that fails on one
    rank must fail on all.
    """

    def configure_ddp(self) -> None:
        pass

    def loss(self, objective: Fit) -> Tensor:
        """The whole batch's loss, as a tensor whose gradient is the whole batch's."""
        weights, failure = trainable(objective), None
        loss, gradients = weights[0].new_zeros(()), [torch.zeros_like(weight) for weight in weights]
        # A field that draws random numbers gets its own on each rank, and leaves the ranks' generators alike.
        seed = int(torch.randint(2**62, ())) + self.global_rank
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            try:
                if (loss := objective.share(self.global_rank, self.world_size)).requires_grad:
                    gradients = list(torch.autograd.grad(loss, weights, materialize_grads=True))
            except SolveError as error:
                loss, failure = loss.detach() + math.nan, str(error)
        total = self.reduce(flatten([loss, *gradients]), reduce_op="sum")
        if total[0].isnan():
            failures: list[str | None] = [None] * self.world_size
            distributed.all_gather_object(failures, failure)
            for message in filter(None, failures):
                raise SolveError(message)
        flat = torch.cat([weight.reshape(-1) for weight in weights])
        return total[0] + (flat - flat.detach()) @ total[1:]
