"""A policy's first weights: those that imitate regulators along the best paths from scattered starts."""

import torch
from torch import Tensor, nn

from relode.training.control.feedback import Feedback
from relode.training.control.regulators import Regulators

RATE, BATCH_SIZE, LINEAR_SAMPLES = 0.02, 256, 20_000
CENTRAL_SHARE = 0.2  # of a batch
# In units of the states' and the controls' scales: how far beside a path it is imitated, and the miss from which on a
# sample counts less, since paths that cross may disagree.
OFFSET, LARGE_MISS = 0.15, 0.05
USUAL_SHARE = 0.9  # of the times, in which a typical path stays within the scale


def take_sizes(feedback: Feedback, regulators: Regulators, deviations: Tensor) -> None:
    """A scale stays as it is where no path moves."""
    controls = regulators.controls.clamp(feedback.bounded.low, feedback.bounded.high)
    for owner, paths, least in (
        (feedback, regulators.states, deviations),
        (feedback.bounded, controls, 0),
    ):
        centre = paths.flatten(0, 1).median(0).values
        scale = (paths - centre).abs().quantile(USUAL_SHARE, dim=0).median(0).values.clamp(min=least)
        owner.centre.copy_(centre)
        owner.scale.copy_(scale.where(scale > 0, owner.scale))


@torch.no_grad()
def imitate(feedback: Feedback, regulators: Regulators, clock: Tensor, steps: int) -> None:
    """The linear gain gets all that it can explain, since it alone acts far from the paths. The network gets the rest.

    `clock` has the regulators' times.
    """
    bounded = feedback.bounded
    times, states, wanted = _samples(feedback, regulators, clock, LINEAR_SAMPLES)
    fitted = torch.linalg.lstsq(
        feedback.features(times, states).cpu(), bounded.values_of(wanted).cpu(), driver="gelsd"
    )
    feedback.gain.copy_(fitted.solution.T)
    optimizer = torch.optim.Adam(
        [*feedback.layers.parameters(), *feedback.output.parameters()], RATE, fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        times, states, wanted = _samples(feedback, regulators, clock, BATCH_SIZE)
        with torch.enable_grad():
            found = feedback(times, states)
            nn.functional.huber_loss(
                found / bounded.scale, wanted / bounded.scale, delta=LARGE_MISS
            ).backward()
        optimizer.step()
        schedule.step()
        feedback.zero_grad()


def _samples(
    feedback: Feedback, regulators: Regulators, clock: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Times, states beside the paths, and the regulators' controls there. The first path is the central one."""
    times, paths = regulators.states.shape[:2]
    row, path = torch.randint(times, (count,)), torch.randint(paths, (count,))
    path[: round(CENTRAL_SHARE * count)] = 0
    states = regulators.states[row, path]
    offsets = OFFSET * feedback.scale * torch.randn_like(states) * torch.rand_like(states[:, :1])
    controls = regulators.controls[row, path] + (regulators.gains[row, path] @ offsets[..., None])[..., 0]
    bounded = controls.clamp(feedback.bounded.low, feedback.bounded.high)
    return clock[row, None], states + offsets, bounded
