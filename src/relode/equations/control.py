"""A control problem, read from its text and checked: equations with controls, starts, a horizon and costs."""

import ast
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from relode.compiler.graph.graph import Graph, Value, concatenate
from relode.compiler.graph.interpreter import Interpreter
from relode.equations.expressions import PI, TIME, Expression
from relode.equations.lowering import SystemLowering
from relode.equations.parsing import is_noise_line, parse, parts_of, system_of
from relode.equations.spelling import KEYWORDS, NAME, Statement, bare, parse_expression, statements
from relode.equations.system import System
from relode.errors import InputError

HORIZON, RUNNING_COST, FINAL_COST = "horizon", "running_cost", "final_cost"
CONTROL_FORM = "control u in [-1, 1]"
_DECLARES = re.compile(r"(?i)controls?(?: (?![=~(']|\+=)|$|:)")
_CONTROLS = re.compile(rf"({NAME}(?: ?, ?{NAME})*?)(?: ?(?<![^\W\d])in ?\[([^][]*)\])?")
_DEVIATION = re.compile(r"\+/?-|±")
_INFINITY = re.compile(r"(?i) ?([-+]?) ?inf(inity)? ?")


class Fitted(TypedDict):
    """The equations of a fit. `values` lacks the unknowns that differ between its records.

    `nets` has each network's weights and scales. `clock` is the name of the fit's column of times.
    """

    text: str
    values: dict[str, float]
    nets: list[list[list[float]]]
    clock: str | None


class Declared(NamedTuple):
    """A control, with the code of its bounds."""

    low: str
    high: str
    statement: Statement


class ControlProblem:
    """Minimise ∫ running_cost dt + final_cost, from the time 0 to the `horizon`, over the `controls`.

    `low` and `high` bound each control, and `deviations` are those of each state's start.
    """

    def __init__(self, text: str, fitted: Fitted | None = None) -> None:
        self._declared: dict[str, Declared] = {}
        self._spreads: dict[str, Expression] = {}
        own = [kept for statement in statements(text) for kept in self._read(statement)]
        self.system = system = system_of([*_from_the_fit(fitted, own), *own] if fitted else own)
        self.states, self.controls = system.states, list(self._declared)
        self._nets = _nets_of(system, fitted)
        self._check_names(own)
        self._check_parts()
        self.horizon = self._constant(system.definitions[HORIZON], "the horizon")
        if not self.horizon > 0:
            raise system.lines[HORIZON].error("the horizon must be above 0.")
        self.low, self.high = map(list, zip(*map(self._bounds, self._declared.values()), strict=True))
        self.deviations = [self._deviation(state) for state in self.states]
        self._starts = self._start_graph()
        for state, value in zip(self.states, self.central_start(), strict=True):
            if not value.isfinite():
                raise system.starts[state].statement.error(f"the start of {state} is not a finite number.")

    @property
    def idle(self) -> list[float]:
        """Doing nothing: each control at zero, or at its bound that is nearest to zero."""
        return [min(max(0.0, low), high) for low, high in zip(self.low, self.high, strict=True)]

    def central_start(self) -> Tensor:
        return self.starts(torch.zeros(1, len(self.states)))[0]

    def starts(self, noise: Tensor) -> Tensor:
        """The starts (n, states) that are so many deviations from the central one."""
        return self._starts({"state": noise.double(), "time": noise.new_zeros(1, 1).double()}).clone()

    def lowering(
        self, graph: Graph, values: Mapping[str, Value], kind: Any = SystemLowering, **more: Any
    ) -> Any:
        nets = [(graph.constant(weights), graph.constant(scales)) for weights, scales in self._nets]
        return kind(self.system, graph, values, nets, **more)

    def define(self, lowering: SystemLowering, names: list[str]) -> None:
        """Those of the names that are defined, and all that they need."""
        needed = self.system.sources(names)
        lowering.define([name for name in self.system.order if name in needed], self.system.definitions)

    def _read(self, statement: Statement) -> Iterator[Statement]:
        """What is left of the statement for the equations."""
        if declaration := _DECLARES.match(statement.text):
            self._declare(statement.text[declaration.end() :].strip(), statement)
            return
        name, primes, time, sign, code = parts_of(statement)
        if sign == "~":
            raise statement.error(
                f"'{bare(name)}' is an unknown, and control needs its value. Write = in place of ~, or take the "
                "estimates of a fit with data.fitted=RUN."
            )
        if sign == "+=":
            raise statement.error("a control problem has no rows, and so no jumps.")
        if time is None:
            yield statement
            return
        centre, *deviations = _DEVIATION.split(code)
        if len(deviations) > 1:
            raise statement.error("a start has one deviation, as in: x(0) = 3 +- 0.3")
        for deviation in deviations:
            self._spreads[bare(name) + primes] = Expression(
                parse_expression(deviation, statement), statement
            ).check()
        yield _at_zero(statement._replace(text=f"{name}{primes}({time}) = {centre.strip()}"))

    def _declare(self, code: str, statement: Statement) -> None:
        found = _CONTROLS.fullmatch(code)
        bounds = re.split(r",(?![^()]*\))", found[2] or "-inf,inf") if found else []
        if not found or len(bounds) != 2 or found[2] == "":
            raise statement.error(f"write a control as: {CONTROL_FORM}. The bounds are optional.")
        for name in map(bare, re.findall(NAME, found[1])):
            if name in self._declared:
                raise statement.error(
                    f"line {self._declared[name].statement.line} declares '{name}' already."
                )
            if name in (TIME, *KEYWORDS, *PI):
                raise statement.error(f"'{name}' is taken. Choose another name.")
            self._declared[name] = Declared(low=bounds[0], high=bounds[1], statement=statement)

    def _check_names(self, own: list[Statement]) -> None:
        """Every name must have a value, except in what a fit computes beside the slopes."""
        system = self.system
        for name, declared in self._declared.items():
            if name in system.definitions or name in system.states:
                raise declared.statement.error(f"'{name}' is defined in line {system.lines[name].line} too.")
        if not self.controls:
            free = f" Without a value are: {', '.join(system.inputs[:12])}." if system.inputs else ""
            raise InputError(f"The problem has no control. Declare one, as in: {CONTROL_FORM}.{free}")
        typed = [name for name, expression in system.definitions.items() if expression.statement in own]
        in_starts = [name for expression in system.starts.values() for name in expression.names]
        needed = system.sources([*system.slopes, *typed, *in_starts])
        for name in system.inputs:
            if name in needed and name not in self.controls:
                remedy = f"so give it a value, or declare it with: control {name}"
                raise system.undefined(name, remedy, self.controls)
        moving = system.sources(system.slopes)
        for name, declared in self._declared.items():
            if name not in moving:
                raise declared.statement.error(f"no slope uses the control '{name}'. Use it, or remove it.")

    def _check_parts(self) -> None:
        system = self.system
        for name in system.definitions:
            meant = name.casefold().replace("_", "").replace(" ", "")
            for reserved in (HORIZON, RUNNING_COST, FINAL_COST):
                if (
                    meant == reserved.replace("_", "")
                    and name != reserved
                    and reserved not in system.definitions
                ):
                    raise system.lines[name].error(f"write {reserved}, in these very letters.")
        for state in system.estimated_starts:
            raise system.lines[state].error(
                f"{state} has no start. Add a line such as: {state}(0) = 1 +- 0.1"
            )
        if HORIZON not in system.definitions:
            raise InputError(f"The problem has no horizon. Add a line such as: {HORIZON} = 10")
        if not system.definitions.keys() & {RUNNING_COST, FINAL_COST}:
            raise InputError(
                f"The problem has no cost. Add a line {RUNNING_COST} = …, {FINAL_COST} = …, or both."
            )
        used = system.sources(name for expression in system.expressions for name in expression.names)
        for name in system.definitions:
            if "cost" in name.casefold() and name not in (*used, *system.slopes, RUNNING_COST, FINAL_COST):
                raise system.lines[name].error(
                    f"nothing uses '{name}'. The costs are {RUNNING_COST} and {FINAL_COST}."
                )
        uncontrolled = [*system.starts.values(), *filter(None, [system.definitions.get(FINAL_COST)])]
        for expression in uncontrolled:
            for name in system.sources(expression.names).intersection(self.controls):
                raise expression.statement.error(
                    f"a start or a final cost cannot depend on the control '{name}'."
                )

    def _constant(self, expression: Expression, what: str) -> float:
        system = self.system
        for name in expression.names:
            if name not in PI and (name not in system.definitions or not system.is_constant(name)):
                raise expression.statement.error(f"{what} must be a number, and '{name}' is none.")
        if any(expression.calls("net")):
            raise expression.statement.error(f"{what} must be a number.")
        lowering = self.lowering(graph := Graph(), {})
        self.define(lowering, expression.names)
        nothing = torch.zeros(1, 1, dtype=torch.float64)
        number = Interpreter(graph.finish(lowering(expression.tree)))(
            {"state": nothing, "time": nothing}
        ).item()
        if not math.isfinite(number):
            raise expression.statement.error(f"{what} must be a finite number.")
        return number

    def _bounds(self, declared: Declared) -> tuple[float, float]:
        def bound(code: str) -> float:
            if infinity := _INFINITY.fullmatch(code):
                return float(f"{infinity[1]}inf")
            expression = Expression(parse_expression(code, declared.statement), declared.statement)
            return self._constant(expression.check(), "a bound")

        low, high = bound(declared.low), bound(declared.high)
        if not low < high:
            raise declared.statement.error("the lower bound must be below the upper one.")
        return low, high

    def _deviation(self, state: str) -> float:
        if state not in self._spreads:
            return 0.0
        if (deviation := self._constant(self._spreads[state], "a deviation")) < 0:
            raise self._spreads[state].statement.error("a deviation cannot be negative.")
        return deviation

    def _start_graph(self) -> Interpreter:
        """A start that is computed from another, as in S(0) = N - I(0), follows that one's draw."""
        system, graph = self.system, Graph()
        noise, lowering = graph.state(len(self.states)), self.lowering(graph, {})
        needed = system.sources([*self.states, *(name for x in system.starts.values() for name in x.names)])
        for name in (name for name in system.start_order if name in needed):
            lowering.define([name], system.definitions | system.starts)
            if name in self.states:
                index = self.states.index(name)
                lowering.values[name] += noise[index] * self.deviations[index]
        return Interpreter(graph.finish(concatenate([lowering.values[name] for name in self.states])))


def _at_zero(start: Statement) -> Statement:
    """The same start, with its time written as 0."""
    if not _is_at_zero(start):
        raise start.error("a control problem starts at the time 0.")
    return start._replace(text=re.sub(r"\( ?start ?\)", "(0)", start.text))


def _is_at_zero(start: Statement) -> bool:
    return re.fullmatch(r" ?(start|0*\.?0*) ?", parts_of(start).time or "") is not None


def _from_the_fit(fitted: Fitted, own: list[Statement]) -> Iterator[Statement]:
    """Its statements with the estimates in place of the unknowns, without its noise, doses and replaced starts."""
    read = [statement._replace(source="the fitted equations") for statement in statements(fitted["text"])]
    given = {(bare(x.name) + x.primes, x.time is not None) for x in map(parts_of, own)}
    for statement in read:
        if is_noise_line(parts := parts_of(statement)):
            continue
        name, primes, time, sign, _ = parts
        state = bare(name) + primes
        if sign == "~" and state in fitted["values"]:
            yield statement._replace(text=f"{name} = {fitted['values'][state]!r}")
        elif sign == "~" and (state, False) not in given:
            raise statement.error(f"each record has its own '{state}'. Give the problem a line {name} = ….")
        elif time is not None and (state, True) not in given and _is_at_zero(statement):
            yield _at_zero(statement)
        elif time is None and sign == "=":
            yield statement
    if (clock := fitted["clock"]) in parse(fitted["text"]).inputs:
        yield read[0]._replace(text=f"`{clock}` = {TIME}")


def _nets_of(system: System, fitted: Fitted | None) -> list[list[list[float]]]:
    def key(call: ast.Call, statement: Statement) -> tuple[str, int]:
        return statement.text, call.col_offset

    known = {}
    if fitted:
        known = dict(zip((key(*net) for net in parse(fitted["text"]).nets), fitted["nets"], strict=True))
    for call, statement in system.nets:
        if key(call, statement) not in known:
            raise statement.error("a network has no weights. Fit it first, and name that run in data.fitted.")
    return [known[key(*net)] for net in system.nets]
