"""The gradient test's result in words."""

from relode.ode.solvers import Adaptive
from relode.optim.taylor import Taylor
from relode.training.gradients.check import Check
from relode.training.gradients.flat_loss import FlatLoss


def verdict(first: Check, check: Check, taylor: Taylor, flat: FlatLoss, mode: str) -> str:
    """`first` is the check at the weights themselves, and `check` the one that decides."""
    suspect = flat.objective.suspect
    if check.failure:
        return f"Failed: there is no gradient. {check.failure}"
    if not check.is_finite:
        return (
            "Failed: the gradient is not finite, although the loss is. Look for a root, a logarithm or a "
            f"division at zero in {suspect}."
        )
    sentences = [_finding(check, flat, mode)]
    if not check.passed and not check.is_inconclusive and taylor.order > 1.5:
        sentences.append(
            "The Taylor test's order hides this, because curvature outweighs the error in its direction."
        )
    elif check.passed and not abs(taylor.order - 2) < 0.2:
        sentences.append(
            "The Taylor test's order is not 2, because its line crosses kinks such as ReLU's, or has too little "
            "curvature to outweigh even so small an error."
        )
    if check is not first and not check.is_inconclusive:
        cause = (
            "on a kink, or so near a minimum that finite differences cannot judge the gradient"
            if first.doubt
            else f"where the gradient has a norm of {first.exact.norm():.1e} and a relative error of "
            f"{first.error(first.tested):.1e}"
        )
        sentences.append(f"The test was made {check.offset:.1%} away from the weights, which lie {cause}.")
    return " ".join(sentences)


def _finding(check: Check, flat: FlatLoss, mode: str) -> str:
    error, suspect = check.error(check.tested), flat.objective.suspect
    if wrong := check.wrong:
        named = ", ".join(f"{x.name} (by about {_share(x.error, x.truth)})" for x in wrong[:3])
        more = f" and {len(wrong) - 3} more" if len(wrong) > 3 else ""
        return (
            f"Failed: backpropagation itself disagrees with finite differences of the loss, in {named}{more}. "
            f"Every gradient mode inherits this. Look in {suspect} for a wrong custom backward, or for .detach(), "
            ".item() or no_grad."
        )
    if check.unclear and check.rounds:
        return (
            f"Inconclusive: {suspect} computes with fewer digits than float64, too few for finite differences. "
            "Let it follow its input's dtype, without .float()."
        )
    if check.unclear:
        return (
            f"Inconclusive: the loss is too noisy or too flat for finite differences to judge the gradient of "
            f"{check.unclear[0].name}. Look for rounding or randomness in {suspect}, or for saturated units."
        )
    if check.passed and mode == "direct" and not error:
        return "Passed: finite differences confirm backpropagation in every tensor."
    if check.passed:
        caution = " The adjoint's error changes with the weights: gradient.monitor=10 logs it in training."
        return (
            f"Passed: finite differences confirm backpropagation in every tensor, and gradient={mode} has a "
            f"relative error of {error:.1e} against it (at most {check.tolerance:.0e} passes)."
            + caution
            * (mode == "adjoint")
        )
    failed = (
        f"Failed: gradient={mode} has a relative error of {error:.1e} (at most {check.tolerance:.0e} passes)."
    )
    if mode != "adjoint":
        return f"{failed} Backpropagation in float64 is right: use gradient=direct backend=torch trainer.precision=64."
    assert flat.integrator is not None
    solvers = {"solver": flat.integrator.solver, "gradient": flat.integrator.adjoint_solver}
    remedies = [
        f"lower {group}.rtol and {group}.atol" if isinstance(solver, Adaptive) else f"raise {group}.steps"
        for group, solver in solvers.items()
        if solver
    ]
    return (
        f"{failed} The field's derivatives are right, but the continuous adjoint is only as exact as its solves, "
        f"and these are too coarse. Either {' and '.join(remedies)}, or use gradient=direct or checkpoint, which "
        "are exact at any step size."
    )


def _share(error: float, truth: float) -> str:
    return f"{float(f'{100 * error / truth:.2g}'):g} %" if truth else "all of it"
