"""Equations, read from their text and checked."""

import ast
import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import torch

from relode import limits
from relode.compiler.graph.graph import Graph
from relode.compiler.graph.interpreter import Interpreter
from relode.equations.expressions import PI, Expression, Lowering
from relode.equations.spelling import KEYWORDS, NAME, Statement, bare, parse_expression, statements
from relode.errors import InputError, suggest

TIME = "t"
FORMS = "Write x' = …, name = …, k ~ guess, x(0) = … or x += column."
_LINE = re.compile(rf"({NAME})('*)\s*(?:\(([^()]*)\))?\s*(=(?!=)|~|\+=)(.*)")
_LEIBNIZ = re.compile(rf"^d ?({NAME})\s*/\s*dt\s*=")
_UNKNOWN = re.compile(r"(.*?)(?:(?<![^\W\d])in\s*\[([^][,]*),([^][,]*)\])?\s*(\bper record)?")


class Parts(NamedTuple):
    """Of a statement such as x'(0) = 1. `time` is None unless it gives a start."""

    name: str
    primes: str
    time: str | None
    sign: str
    code: str


def parts_of(statement: Statement) -> Parts:
    if not (found := _LINE.fullmatch(_LEIBNIZ.sub(r"\1' =", statement.text))):
        raise statement.error(f"this is not an equation. {FORMS}")
    return Parts(*found.groups())


class Unknown(NamedTuple):
    guess: float
    low: float
    high: float
    is_per_record: bool
    statement: Statement


class System:
    """A state x has the slope named x', which is a definition, or a state itself if x'' is defined.

    `start_time` is None for each record's first row. `inputs` and `doses` are the names that are left for columns.
    """

    def __init__(self, read: Iterable[Statement]) -> None:
        self.states: list[str] = []
        self.definitions: dict[str, Expression] = {}
        self.unknowns: dict[str, Unknown] = {}
        self.starts: dict[str, Expression] = {}
        self.jumps: list[tuple[str, Expression]] = []
        self.start_time: float | None = None
        self.lines: dict[str, Statement] = {}  # where each name is defined, or else first used
        for statement in read:
            self._read(statement)
        self._check_states()
        self.starts = {name: self._with_other_starts(own) for name, own in self.starts.items()}
        for expression in self.expressions:
            expression.check()
        self.nets = [(call, x.statement) for x in self.expressions for call in x.calls("net")]
        self._check_sizes()
        known = {*self.lines, TIME, *PI}
        self.doses = [self._dose(expression, known) for _, expression in self.jumps]
        self.inputs: list[str] = []
        for expression in (*self.definitions.values(), *self.starts.values()):
            self.inputs += [
                name for name in expression.names if name not in known and name not in self.inputs
            ]
        for expression in sorted(self.expressions, key=lambda own: own.statement.line):
            self.lines = dict.fromkeys(expression.names, expression.statement) | self.lines
        self.order = self._ordered(self.definitions)
        self.start_order = self._ordered(self.definitions | self.starts)
        self._check_use()
        self._changing = self._following([TIME, *self.states, *self.inputs])

    @property
    def expressions(self) -> list[Expression]:
        return [*self.definitions.values(), *self.starts.values(), *(jump for _, jump in self.jumps)]

    @property
    def estimated_starts(self) -> list[str]:
        return [state for state in self.states if state not in self.starts]

    @property
    def slopes(self) -> list[str]:
        return [f"{state}'" for state in self.states]

    def sources(self, names: Iterable[str]) -> set[str]:
        """These names, and all that they are computed from."""
        found = set(names)
        for name in reversed(self.order):
            found.update(self.definitions[name].names if name in found else ())
        return found

    def is_constant(self, name: str) -> bool:
        return name not in self._changing

    def quantities(self, outputs: Iterable[str]) -> list[str]:
        """The outputs, the other states, the derived quantities that change, and those of unknowns alone."""
        estimated = self._following(self.unknowns)
        named = [name for name in self.definitions if name[-1] != "'"]
        derived = [*(x for x in named if x in self._changing), *(x for x in named if x in estimated)]
        return list(dict.fromkeys([*outputs, *self.states, *derived]))

    def undefined(self, name: str, remedy: str, columns: Iterable[str] = ()) -> InputError:
        if name.endswith("'"):
            return self.lines[name].error(f"{name} is not defined. Add a line {name} = ….")
        known = [*self.unknowns, *self.states, *(x for x in self.definitions if x[-1] != "'"), *columns]
        alike = [other for other in known if other.casefold() == name.casefold()]
        hint = f"Did you mean '{alike[0]}'? Case matters." if alike else suggest(name, known)
        hint = "Write exp(x) for e^x." if name == "e" else hint
        return self.lines[name].error(f"'{name}' is not defined, {remedy}. {hint}")

    def _following(self, names: Iterable[str]) -> set[str]:
        """These names, and all that is computed from them."""
        found = set(names)
        for name in self.order:
            found.update([name] if found.intersection(self.definitions[name].names) else ())
        return found

    def _read(self, statement: Statement) -> None:
        name, primes, time, sign, code = parts_of(statement)
        if bare(name) == TIME or name in KEYWORDS:
            raise statement.error(
                f"'{name}' is {'taken' if name in KEYWORDS else 'the time'}. Choose another name."
            )
        name = bare(name)
        if len(primes) > 2 or "'" in name or (time is not None and sign != "=") or (primes and sign == "~"):
            raise statement.error(f"its left side has no meaning. {FORMS}")
        if sign == "~":
            self._define(name, statement)
            self.unknowns[name] = _unknown(code, statement)
            return
        expression = Expression(parse_expression(code, statement), statement)
        if sign == "+=":
            self.jumps.append((name + primes, expression))
        elif time is not None:
            self._read_start(name + primes, time, expression)
        else:
            for count in range(len(primes) + 1):
                self._define(name + primes[:count], statement)
            self.states += [name + primes[:count] for count in range(len(primes))]
            self.definitions[name + primes] = expression

    def _define(self, name: str, statement: Statement) -> None:
        if name in self.lines:
            is_mixed = (name in self.states) != ("'" in statement.text.partition("=")[0])
            remedy = f" Write a state's first value as {name}(0) = …." * is_mixed
            first = self.lines[name]
            place = f"line {first.line}" + (f" of {first.source}" if first.source != statement.source else "")
            raise statement.error(f"'{name}' is defined in {place} already.{remedy}")
        self.lines[name] = statement

    def _read_start(self, name: str, code: str, expression: Expression) -> None:
        statement = expression.statement
        if code.strip() == TIME:
            raise statement.error(f"write {name} without (t).")
        time = None if code.strip() == "start" else _number(code, statement, "the time of a start")
        if self.starts and time != self.start_time:
            line = next(iter(self.starts.values())).statement.line
            raise statement.error(
                f"line {line} gives a start at another time. Name one time in all such lines."
            )
        if name in self.starts:
            raise statement.error(
                f"line {self.starts[name].statement.line} gives the start of {name} already."
            )
        self.starts[name], self.start_time = expression, time

    def _with_other_starts(self, expression: Expression) -> Expression:
        """In S(0) = N - I(0), the call stands for the state I."""
        states, start = self.states, "start" if self.start_time is None else self.start_time

        class Reader(ast.NodeTransformer):
            def visit_Call(self, call: ast.Call) -> ast.AST:
                if (name := getattr(call.func, "id", None)) not in states:
                    return self.generic_visit(call)
                if [getattr(x, "value", getattr(x, "id", None)) for x in call.args] != [start]:
                    raise expression.statement.error(f"{name} is known only at the time of the start.")
                return call.func

        return expression._replace(tree=Reader().visit(expression.tree))

    def _check_states(self) -> None:
        if not self.states:
            raise InputError("The equations have no state. Give one its slope, as in: x' = -k * x")
        for name, expression in (*self.starts.items(), *self.jumps):
            if name not in self.states:
                raise expression.statement.error(f"'{name}' is not a state. {suggest(name, self.states)}")

    def _check_sizes(self) -> None:
        arguments = max((len(call.args) for call, _ in self.nets), default=0)
        for what, count, most in (
            ("states", len(self.states), limits.STATES),
            ("unknowns", len(self.unknowns), limits.UNKNOWNS),
            ("networks", len(self.nets), limits.NETS),
            ("arguments of one network", arguments, limits.NETS),
        ):
            if count > most:
                raise InputError(f"The equations have {count:,} {what}; the limit is {most}.")

    def _dose(self, expression: Expression, known: set[str]) -> str:
        columns = [name for name in expression.names if name not in known]
        if len(columns) != 1:
            remedy = f" Give any other a name of its own, as in: value = {columns[-1]}" if columns else ""
            raise expression.statement.error(
                f"a jump names one column, whose rows say when it happens, but this names {len(columns)}.{remedy}"
            )
        return columns[0]

    def _ordered(self, expressions: Mapping[str, Expression]) -> list[str]:
        try:
            order = TopologicalSorter({name: own.names for name, own in expressions.items()}).static_order()
            return [name for name in order if name in expressions]
        except CycleError as error:
            cycle = error.args[1][::-1]
            raise expressions[cycle[0]].statement.error(
                f"the definition is circular: {' needs '.join(cycle[:12])}. Solve it for one of them."
            ) from None

    def _check_use(self) -> None:
        used = {name for expression in self.expressions for name in expression.names}
        for name in (name for name in (*self.inputs, *self.doses) if name.endswith("'")):
            raise self.undefined(name, "")
        for name, unknown in self.unknowns.items():
            if name not in used:
                hint = f" Undefined names are: {', '.join(self.inputs[:12])}." * bool(self.inputs)
                raise unknown.statement.error(f"nothing uses '{name}'. Use it, or remove this line.{hint}")


@lru_cache(maxsize=64)
def parse(text: str) -> System:
    return System(statements(text))


def _unknown(code: str, statement: Statement) -> Unknown:
    found = _UNKNOWN.fullmatch(re.sub(r"(\bper record) (in\s*\[.*)", r"\2 \1", code.strip()))
    if not found or re.search(r"\b(in|per)\b|\[", found[1]):
        raise statement.error(
            "write an unknown as: k ~ 0.5 in [0, inf] per record. The last two are optional."
        )
    guess, low, high = (
        _number(part or default, statement, what, is_bound=bool(default))
        for part, default, what in zip(
            found.groups()[:3], ("", "-inf", "inf"), ("a guess", "a bound", "a bound"), strict=True
        )
    )
    if not low < high:
        raise statement.error(
            "the lower bound must be below the upper one. To fix a value, write = instead of ~."
        )
    if not low <= guess <= high:
        raise statement.error(f"the guess {guess:g} is outside its bounds [{low:g}, {high:g}]. Move either.")
    return Unknown(guess, low, high, bool(found[4]), statement)


def _number(code: str, statement: Statement, what: str, is_bound: bool = False) -> float:
    try:
        number = float(code)
    except ValueError:
        expression = Expression(parse_expression(code, statement), statement).check()
        if set(expression.names) - set(PI) or any(expression.calls("net")):
            raise statement.error(f"{what} must be a number, not '{code.strip()[:40]}'.") from None
        graph = Graph()
        graph.finish(Lowering(graph, {})(expression.tree))
        nothing = torch.zeros(1, 1, dtype=torch.float64)
        number = Interpreter(graph)({"state": nothing, "time": nothing}).item()
    if math.isnan(number) or (math.isinf(number) and not is_bound):
        raise statement.error(f"{what} must be a finite number, not '{code.strip()[:40]}'.")
    return number
