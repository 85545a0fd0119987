"""A system of ODEs with its unknowns, doses and noise, as plain data that is checked when it is made."""

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np

from relode import limits
from relode.equations.expressions import PI, TIME, Expression, evaluate
from relode.equations.spelling import Statement
from relode.errors import InputError, suggest

# The distributions of a measurement about its curve, and what the argument of each is.
FAMILIES = {"normal": "deviation", "lognormal": "deviation", "poisson": None, "negative_binomial": "size"}


class Unknown(NamedTuple):
    guess: float
    low: float
    high: float
    is_per_record: bool
    statement: Statement


class Dose(NamedTuple):
    """Adds the `amount` to a state at each row where its column holds a number: at once, or over the `duration`."""

    state: str
    amount: Expression
    duration: Expression | None


class Dosing(NamedTuple):
    """A dose taken apart. It is given in the rows where `column` holds a number and the `condition` is true."""

    state: str
    column: str
    amount: Expression
    condition: Expression | None
    duration: Expression | None

    @property
    def may_be_spread(self) -> bool:
        """Over a duration, for which the rates of overlapping doses must add up."""
        return self.amount.is_proportional_to(self.column)


class Noise(NamedTuple):
    family: str
    argument: Expression | None
    statement: Statement


@dataclass(eq=False, kw_only=True)
class System:
    """A state x has the slope named x', which is a definition, or a state itself if x'' is defined.

    `start_time` is None for each record's first row, and `noises` are by the name of their output.

    Names that it does not define are left for columns: `inputs` run on between rows, and `event_columns` are read
    only at a dose's own row.
    """

    states: list[str]
    definitions: dict[str, Expression]
    unknowns: dict[str, Unknown] = field(default_factory=dict)
    starts: dict[str, Expression] = field(default_factory=dict)
    start_time: float | None = None
    doses: list[Dose] = field(default_factory=list)
    noises: dict[str, Noise] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._check_states()
        for expression in self.expressions:
            expression.check()
        self.nets = [(call, x.statement) for x in self.expressions for call in x.calls("net")]
        self._check_sizes()
        self._known = {*self.states, *self.definitions, *self.unknowns, TIME, *PI}
        self.lines = self._lines()
        self.inputs = self._columns_in([*self.definitions.values(), *self.starts.values(), *self._arguments])
        self.order = self._ordered(self.definitions)
        self.start_order = self._ordered(self.definitions | self.starts)
        self._changing = self._following([TIME, *self.states, *self.inputs])
        self.dosings = [self._dosing(dose) for dose in self.doses]
        parts = [x for dosing in self.dosings for x in (dosing.condition, dosing.duration) if x]
        self.event_columns = self._columns_in([*(dosing.amount for dosing in self.dosings), *parts])
        self._check_use()
        self._keep_noise_positive()

    @property
    def expressions(self) -> list[Expression]:
        of_doses = [x for dose in self.doses for x in (dose.amount, dose.duration) if x]
        return [*self.definitions.values(), *self.starts.values(), *of_doses, *self._arguments]

    @property
    def dose_columns(self) -> list[str]:
        return [dosing.column for dosing in self.dosings]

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

    def of_noise_alone(self, outputs: Iterable[str]) -> set[str]:
        """The names on which the noise depends, but no curve."""
        of_doses = [x for dose in self.doses for x in (dose.amount, dose.duration) if x]
        read = [name for expression in (*self.starts.values(), *of_doses) for name in expression.names]
        of_noise = self.sources(name for argument in self._arguments for name in argument.names)
        return of_noise - self.sources([*self.states, *self.slopes, *outputs, *read])

    def is_constant(self, name: str) -> bool:
        return name not in self._changing

    def quantities(self, outputs: Iterable[str]) -> list[str]:
        """The outputs, the other states, the derived quantities that change, and those of unknowns alone."""
        estimated = self._following(self.unknowns)
        named = [name for name in self.definitions if name[-1] != "'"]
        derived = [*(x for x in named if x in self._changing), *(x for x in named if x in estimated)]
        return list(dict.fromkeys([*outputs, *self.states, *derived]))

    def at_rows(self, expression: Expression, columns: Mapping[str, np.ndarray]) -> np.ndarray:
        """The values of an expression of columns and constants."""
        needed = self.sources(expression.names)
        definitions = {name: self.definitions[name] for name in self.order if name in needed}
        return evaluate(expression, {name: x for name, x in columns.items() if name in needed}, definitions)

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

    @property
    def _arguments(self) -> list[Expression]:
        return [noise.argument for noise in self.noises.values() if noise.argument]

    def _lines(self) -> dict[str, Statement]:
        """Where each name is defined, or else first used."""
        lines: dict[str, Statement] = {}
        for expression in sorted(self.expressions, key=lambda each: each.statement.line):
            lines = dict.fromkeys(expression.names, expression.statement) | lines
        for name, definition in self.definitions.items():
            lines |= dict.fromkeys([name, name.removesuffix("'"), name.rstrip("'")], definition.statement)
        return lines | {name: unknown.statement for name, unknown in self.unknowns.items()}

    def _columns_in(self, expressions: Iterable[Expression]) -> list[str]:
        return list(dict.fromkeys(name for x in expressions for name in x.names if name not in self._known))

    def _is_data(self, expression: Expression) -> bool:
        """Whether it follows from a row's cells, with nothing to simulate or estimate."""
        sources = self.sources(expression.names)
        parts = [expression, *(self.definitions[name] for name in sources if name in self.definitions)]
        has_net = any(any(part.calls("net")) for part in parts)
        return not has_net and sources.isdisjoint([TIME, *self.states, *self.unknowns])

    def _dosing(self, dose: Dose) -> Dosing:
        amount, condition, error = dose.amount, None, dose.amount.statement.error
        match amount.tree:
            case ast.IfExp(test=test, body=body, orelse=ast.Constant(value=0)):
                chosen, choice = amount._replace(tree=body), amount._replace(tree=test)
                if self._is_data(choice) and self._columns_in([chosen]):
                    amount, condition = chosen, choice
        columns = self._columns_in([amount])
        if len(columns) != 1:
            remedy = f" Give any other a name of its own, as in: value = {columns[-1]}" if columns else ""
            raise error(
                f"a jump names one column, whose rows say when it happens, but this names {len(columns)}.{remedy}"
            )
        dosing = Dosing(
            state=dose.state, column=columns[0], amount=amount, condition=condition, duration=dose.duration
        )
        if dose.duration and not self._is_data(dose.duration):
            raise error(
                "a duration must follow from columns and constants. For an unknown one, write the flow in the slope, "
                "as in: dose / D if t < D else 0."
            )
        if dose.duration and not dosing.may_be_spread:
            raise error(f"an amount that is given over a duration must be a multiple of {columns[0]}.")
        return dosing

    def _keep_noise_positive(self) -> None:
        """Were a part of a deviation negative, it could cancel the others at one cell, whose likelihood has no limit."""
        parts, of_noise = (
            {x for argument in self._arguments for x in argument.factors},
            self.of_noise_alone(self.noises),
        )
        for name in reversed(self.order):
            parts.update(self.definitions[name].factors if name in parts else ())
        self.unknowns = {
            name: x._replace(low=0.0) if name in parts & of_noise and x.low == -np.inf and x.guess > 0 else x
            for name, x in self.unknowns.items()
        }

    def _check_states(self) -> None:
        if not self.states:
            raise InputError("The equations have no state. Give one its slope, as in: x' = -k * x")
        for name, expression in (*self.starts.items(), *((dose.state, dose.amount) for dose in self.doses)):
            if name not in self.states:
                raise expression.statement.error(f"'{name}' is not a state. {suggest(name, self.states)}")
        quantities = [*self.states, *self.definitions]
        for name, noise in self.noises.items():
            if name not in quantities:
                raise noise.statement.error(
                    f"'{name}' is no state or derived quantity, and so has no noise. {suggest(name, quantities)}"
                )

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
        for name in (name for name in (*self.inputs, *self.event_columns) if name.endswith("'")):
            raise self.undefined(name, "")
        for name, unknown in self.unknowns.items():
            if name not in used:
                hint = f" Undefined names are: {', '.join(self.inputs[:12])}." * bool(self.inputs)
                raise unknown.statement.error(f"nothing uses '{name}'. Use it, or remove this line.{hint}")
