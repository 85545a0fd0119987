"""A call that torchdiffeq takes, with those of its faults mended that relode's own engines do not have.

The call is first made as it is. Solves on the side then look for the faults, and only if one is found is the call made
again: with further places for the steps to end, further tensors for the adjoint, or further states for it to store.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torchdiffeq
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from relode.compiler.internals import is_traced, is_transformed
from relode.errors import InputError, SolveError
from relode.ode.eager.captured import Captured, Substituting, random_state, same_random_state, without_trace
from relode.ode.methods import failures, rest, retracing
from relode.ode.methods.engine import Nudge
from relode.ode.methods.steppers import check_resolved, check_stable
from relode.ode.solvers import Stats
from relode.ode.switches import refusing_switches
from relode.ode.torchdiffeq.call import Call, Method
from relode.ode.torchdiffeq.internals import adjoint_parameters
from relode.ode.torchdiffeq.options import FIXED, MOST_STEPS
from relode.ode.torchdiffeq.stand_in import StandIn
from relode.ode.tuples import parted

ADAMS_ORDER = 4  # that its multistep methods have at least


def delegate(call: Call, stats: Stats | None) -> Any:
    if call.adjoint is not None and call.adjoint_params is None and isinstance(call.func, torch.nn.Module):
        return _Delegated(
            call._replace(adjoint_params=adjoint_parameters(call.func)), stats, finds_weights=True
        ).result()
    return _Delegated(call, stats, finds_weights=False).result()


class _Delegated:
    def __init__(self, call: Call, stats: Stats | None, finds_weights: bool) -> None:
        self.call, self.stats = call, stats
        self.is_checked = not (is_traced() or torch.jit.is_tracing())
        self.finds_weights = finds_weights and self.is_checked and torch.is_grad_enabled()
        self.shapes = [tuple(part.shape) for part in call.y0] if isinstance(call.y0, tuple) else []

    def result(self) -> Any:
        found = self._solve(self.call)
        if not self.is_checked or len(self.call.t) < 2:
            return found
        states, times = self._flat(found), self._times(found)
        if states.is_complex():
            return found if self.call.adjoint is None else self._for_adjoint(found)
        call, method = self.call, self.call.forward
        if method.is_adaptive:
            check_resolved(states, *_tolerances(method))
            if stops := [*self._stops_for_pulses(states, times), *self._stops_for_rest(states, times)]:
                call = call._replace(forward=_with_stops(method, stops))
        else:
            self._check_fixed(states, times)
        if self.finds_weights and (missed := self._missed_weights()):
            call = call._replace(adjoint_params=(*(call.adjoint_params or ()), *missed))
        if call is not self.call:
            self.call, found = call, self._solve(call)
        if call.adjoint is None:
            return refusing_switches(found, call.func)
        if self._flat(found).requires_grad and self._has_gone_astray(found):
            found = self._with_more_states()
        return refusing_switches(self._for_adjoint(found), call.func)

    def _solve(self, call: Call) -> Any:
        is_adaptive = call.forward.is_adaptive
        self.stand_in = StandIn(
            call.func, self.stats, is_adaptive=is_adaptive, watches_all=self.finds_weights
        )
        arguments = _with_budget(call.forward)._asdict() | {"event_fn": call.event_fn}
        try:
            if call.adjoint is None:
                return torchdiffeq.odeint(self.stand_in, call.y0, call.t, **arguments)
            if call.is_refused:  # in torchdiffeq's own words
                arguments["options"] = call.forward.options
            elif call.backward.method != call.forward.method and call.adjoint.options is None:
                call = call._replace(adjoint=call.adjoint._replace(options={}))
            assert call.adjoint is not None
            arguments |= {f"adjoint_{name}": value for name, value in call.adjoint._asdict().items()}
            return torchdiffeq.odeint_adjoint(
                self.stand_in, call.y0, call.t, **arguments, adjoint_params=call.adjoint_params
            )
        except RuntimeError as error:
            if is_adaptive and is_transformed():
                raise failures.adaptive_under_transform() from error
            raise

    def _stops_for_pulses(self, states: Tensor, times: np.ndarray) -> list[float]:
        """If steps have passed several outputs, and a solve that ends a step at each gives other states."""
        sign = np.sign(times[-1] - times[0])
        passed = np.searchsorted(sign * times, sign * np.append(self.stand_in.starts, times[-1]), "right")
        if not self.stand_in.reads_time or np.diff(passed).max(initial=0) < 2:
            return []
        stops, method = times[1:-1].tolist(), self.call.forward
        with self._aside() as field:
            careful = self._beside(field, _with_stops(method, stops), states[0], times)
        padded = torch.cat([careful, careful[-1:]])
        has_missed = retracing.has_missed(states, padded, *retracing.allowed_miss(_tolerances(method), 0))
        return stops if has_missed else []

    def _stops_for_rest(self, states: Tensor, times: np.ndarray) -> list[float]:
        method, span = self.call.forward, times[-1] - times[0]
        if self.call.adjoint is not None or not states.requires_grad or not span:
            return []
        if (neighbour := rest.neighbour_of(states, states[-1], *_tolerances(method))) is None:
            return []

        def steps(nudge: Nudge | None) -> StandIn:
            tighter = method._replace(rtol=neighbour.rtol, atol=neighbour.atol)
            with self._aside(nudge) as field:
                self._beside(field, tighter, states.new_tensor(neighbour.start), times)
            return field

        own, other = self.stand_in, rest.neighbours_steps(steps)
        if other is None:
            return []
        ends = [(np.append(each.starts[1:], times[-1]) - times[0]) / span for each in (own, other)]
        last_size = min(other.last_size, abs(span))
        is_too_long = own.last_size > rest.LONGER_STEP * last_size or rest.are_too_long(*ends)
        return [*other.starts[1:], times[-1]] if is_too_long else []

    def _check_fixed(self, states: Tensor, times: np.ndarray) -> None:
        method, options = self.call.forward, self.call.forward.options or {}
        if not math.isfinite(failures.largest(states, -1)):
            failed = int(states.isfinite().reshape(len(states), -1).all(1).int().argmin())
            failures.warn(str(failures.non_finite(float(times[failed]), "The steps may be too long. ")))
            return

        def with_halved_steps() -> Tensor:
            halved, finer = method, np.interp(np.arange(2 * len(times) - 1) / 2, np.arange(len(times)), times)
            if options.get("step_size"):
                halved = method._replace(options=options | {"step_size": options["step_size"] / 2})
            with self._aside() as field:
                return self._beside(field, halved, states[0], finer)

        if method.method != "scipy_solver" and not options.get("grid_constructor"):
            check_stable(states, failures.largest(states, -1), with_halved_steps)

    def _missed_weights(self) -> list[Tensor]:
        """Those that the field uses and that are not among its parameters, nor wholly made of them."""
        known, missed = list(self.call.adjoint_params or ()), []
        for tensor in self.stand_in.noticing.found.values():
            if any(tensor is weight for weight in known):
                continue
            reaches_known, reaches_others = _origins(
                tensor, [*known, *(x for x in self.stand_in.noticing.found.values() if x is not tensor)]
            )
            if reaches_known and reaches_others:
                raise InputError(
                    "The field uses a tensor that is made both of its parameters and of others, which torchdiffeq's "
                    "adjoint would miss or count twice. Name the tensors in adjoint_params."
                )
            if reaches_others:
                missed.append(tensor)
        return missed

    def _has_gone_astray(self, found: Any) -> bool:
        """Whether y, solved for backward as the adjoint will, arrives far from the stored states."""
        states, times, method = self._flat(found).detach(), self._times(found), self.call.backward
        options = {key: x for key, x in (method.options or {}).items() if key != "norm"}
        if not (method.is_adaptive or options.get("step_size")) or self._is_random() or times[0] == times[-1]:
            return False
        rtol, atol = _tolerances(method)
        method = Method(method.method, rtol, atol, options)
        try:
            with self._aside(method=method) as field:
                arrived = [
                    self._beside(field, method, states[i], times[[i, i - 1]])[-1]
                    for i in range(1, len(times))
                ]
        except SolveError:
            return True
        order = FIXED[method.method].order if method.method in FIXED else ADAMS_ORDER
        allowed = retracing.allowed_miss((rtol, atol) if method.is_adaptive else None, order)
        if self.call.event_fn is not None:  # No states can be added, so only a hopeless miss is of interest.
            allowed = max(allowed[0], retracing.HOPELESS), allowed[1]
        return retracing.has_missed(torch.stack(arrived), states, *allowed)

    def _with_more_states(self) -> Any:
        """The call once more, with an output at every step, of which the user sees only their own."""
        call = self.call
        if call.event_fn is not None:
            raise retracing.astray()
        times = call.t.numpy(force=True)
        sign, more = np.sign(times[-1] - times[0]), np.array(self.stand_in.starts)
        if not call.forward.is_adaptive:
            step_size = float((call.forward.options or {}).get("step_size") or abs(times[-1] - times[0]))
            more = np.arange(times[0], times[-1], sign * step_size)
        more = np.setdiff1d(more.astype(times.dtype), times)
        order = np.argsort(sign * np.concatenate([times, more]))
        found = self._solve(call._replace(t=torch.cat([call.t, call.t.new_tensor(more)])[order.tolist()]))
        seen = np.argsort(order)[: len(times)].tolist()
        return tuple(part[seen] for part in found) if self.shapes else found[seen]

    def _for_adjoint(self, found: Any) -> Any:
        if self._is_random() and torch.is_grad_enabled():
            failures.warn_of_random_adjoint()
        self.stand_in.captured = Captured(self.call.func, [], self.call.t.device)
        for part in self._parts(found):
            if part.requires_grad:
                part.register_hook(_refuse_second_derivatives)
        return found

    def _is_random(self) -> bool:
        first = self.stand_in.random
        return first is not None and not same_random_state(first, random_state(self.call.parts[0].device))

    @contextmanager
    def _aside(self, nudge: Nudge | None = None, method: Method | None = None) -> Iterator[StandIn]:
        """A field for solves that only check the call, by `method` if that is not the forward one."""
        call = self.call
        field = StandIn(
            call.func, None, is_adaptive=(method or call.forward).is_adaptive, has_callbacks=False
        )
        field.is_first = False
        with without_trace(call.func, call.parts[0].device):
            weights = self.stand_in.noticing.found.values()
            with Substituting(weights, nudge) if nudge else nullcontext():
                yield field

    def _beside(self, field: StandIn, method: Method, start: Tensor, times: np.ndarray) -> Tensor:
        """The flat states of such a solve."""
        y0 = parted(start.detach(), self.shapes) if self.shapes else start.detach()
        try:
            found = torchdiffeq.odeint(
                field, y0, self.call.t.new_tensor(times), **_with_budget(method)._asdict()
            )
        except AssertionError as error:  # as torchdiffeq fails
            raise SolveError(
                str(error), "step budget" if "max_num_steps" in str(error) else "blow-up"
            ) from None
        return self._joined(found)

    def _parts(self, found: Any) -> Sequence[Tensor]:
        solution = found if self.call.event_fn is None else found[1]
        return solution if self.shapes else [solution]

    def _flat(self, found: Any) -> Tensor:
        return self._joined(found if self.call.event_fn is None else found[1])

    def _joined(self, solution: Any) -> Tensor:
        return torch.cat([part.reshape(len(part), -1) for part in solution], 1) if self.shapes else solution

    def _times(self, found: Any) -> np.ndarray:
        times = self.call.t.detach().double().cpu().numpy().copy()
        if self.call.event_fn is not None:
            times[-1] = found[0].item()
        return times


def _tolerances(method: Method) -> tuple[float, float]:
    """The tightest, if the state's parts or entries each have their own."""

    def least(given: Any) -> float:
        return min(
            float(torch.as_tensor(x, dtype=torch.float64).min())
            for x in (given if isinstance(given, tuple | list) else [given])
        )

    return least(method.rtol), least(method.atol)


def _with_budget(method: Method) -> Method:
    if not method.is_adaptive or not isinstance(method.options, dict | None):
        return method
    return method._replace(options={"max_num_steps": MOST_STEPS} | (method.options or {}))


def _with_stops(method: Method, stops: Sequence[float]) -> Method:
    """torchdiffeq refuses a time that is both a stop and a jump."""
    options = method.options or {}
    given, jumps = (
        torch.as_tensor([] if options.get(key) is None else options[key]).tolist()
        for key in ("step_t", "jump_t")
    )
    ends = np.setdiff1d(np.union1d(given, stops), jumps)
    return method._replace(options=options | {"step_t": torch.from_numpy(ends)})


def _origins(tensor: Tensor, known: Sequence[Tensor]) -> tuple[bool, bool]:
    """Whether its gradient reaches any of the `known` tensors, and whether it reaches any other leaf."""
    ends = {get_gradient_edge(weight).node for weight in known if weight.requires_grad}
    pending: list[Any] = [get_gradient_edge(tensor).node]
    seen, reaches_others = set(), False
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if node not in ends:
                reaches_others |= not node.next_functions
                pending += [following for following, _ in node.next_functions]
    return not seen.isdisjoint(ends), reaches_others


def _refuse_second_derivatives(_: Tensor) -> None:
    if torch.is_grad_enabled():
        raise InputError(
            "torchdiffeq's adjoint gives zeros for second derivatives, and for a product with the Jacobian that is "
            "taken as one. Use odeint."
        )
