"""From the statements of typed equations to a `System`."""

import ast
import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from relode.equations.expressions import PI, TIME, Expression, evaluate
from relode.equations.spelling import KEYWORDS, NAME, Statement, bare, parse_expression, statements
from relode.equations.system import FAMILIES, Dose, Noise, System, Unknown

FORMS = "Write x' = …, name = …, k ~ guess, x(0) = … or x += column."
_LINE = re.compile(rf"({NAME})('*)\s*(?:\(([^()]*)\))?\s*(=(?!=)|~|\+=)(.*)")
_LEIBNIZ = re.compile(rf"^d ?({NAME})\s*/\s*dt\s*=")
_UNKNOWN = re.compile(r"(.*?)(?:(?<![^\W\d])in\s*\[([^][,]*),([^][,]*)\])?\s*(\bper record)?")
_NOISE = re.compile(rf"(?i)({'|'.join(FAMILIES)})\s*(?:\((.*)\))?")
_ENDS_IN_AN_OPERAND = re.compile(r".*[\w)`'.]\s*")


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


def is_noise_line(parts: Parts) -> bool:
    return parts.sign == "~" and _NOISE.fullmatch(parts.code.strip()) is not None


@lru_cache(maxsize=64)
def parse(text: str) -> System:
    return system_of(statements(text))


def system_of(read: Iterable[Statement]) -> System:
    reader = _Reader()
    for statement in read:
        reader.read(statement)
    return reader.system()


class _Reader:
    def __init__(self) -> None:
        self.states: list[str] = []
        self.definitions: dict[str, Expression] = {}
        self.unknowns: dict[str, Unknown] = {}
        self.starts: dict[str, Expression] = {}
        self.start_time: float | None = None
        self.doses: list[Dose] = []
        self.noises: dict[str, Noise] = {}
        self.lines: dict[str, Statement] = {}  # where each name is defined

    def system(self) -> System:
        return System(
            states=self.states,
            definitions=self.definitions,
            unknowns=self.unknowns,
            starts={name: self._with_other_starts(start) for name, start in self.starts.items()},
            start_time=self.start_time,
            doses=self.doses,
            noises=self.noises,
        )

    def read(self, statement: Statement) -> None:
        parts = parts_of(statement)
        name, primes, time, sign, code = parts
        if bare(name) == TIME or name in KEYWORDS:
            raise statement.error(
                f"'{name}' is {'taken' if name in KEYWORDS else 'the time'}. Choose another name."
            )
        name = bare(name)
        if is_noise_line(parts) and time is None:
            self._read_noise(name + primes, code, statement)
            return
        if len(primes) > 2 or "'" in name or (time is not None and sign != "=") or (primes and sign == "~"):
            raise statement.error(f"its left side has no meaning. {FORMS}")
        if sign == "~":
            self._define(name, statement)
            self.unknowns[name] = _unknown(code, statement)
            return
        if sign == "+=":
            self.doses.append(_dose(name + primes, code, statement))
            return
        expression = _expression(code, statement)
        if time is not None:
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

    def _read_noise(self, name: str, code: str, statement: Statement) -> None:
        found = _NOISE.fullmatch(code.strip())
        assert found is not None
        family, inside = found[1].lower(), (found[2] or "").strip()
        argument = _expression(inside, statement) if inside else None
        meaning = FAMILIES[family]
        if bool(argument) != bool(meaning) or (argument and isinstance(argument.tree, ast.Tuple)):
            raise statement.error(
                f"write {name} ~ {family}({meaning or ''}). The line gives the noise of an output about its own curve, "
                "and is no prior."
            )
        if name in self.noises:
            raise statement.error(
                f"line {self.noises[name].statement.line} gives the noise of {name} already."
            )
        self.noises[name] = Noise(family=family, argument=argument, statement=statement)


def _expression(code: str, statement: Statement) -> Expression:
    return Expression(parse_expression(code, statement), statement)


def _dose(state: str, code: str, statement: Statement) -> Dose:
    """The word "over" begins the duration only where a name could not stand."""
    for word in re.finditer(NAME, code):
        before = code[: word.start()]
        if word[0] == "over" and _ENDS_IN_AN_OPERAND.fullmatch(before) and before.split()[-1] not in KEYWORDS:
            duration = _expression(code[word.end() :], statement)
            return Dose(state=state, amount=_expression(before, statement), duration=duration)
    return Dose(state=state, amount=_expression(code, statement), duration=None)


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
        expression = _expression(code, statement).check()
        if set(expression.names) - set(PI) or any(expression.calls("net")):
            raise statement.error(f"{what} must be a number, not '{code.strip()[:40]}'.") from None
        number = float(evaluate(expression, columns={})[0])
    if math.isnan(number) or (math.isinf(number) and not is_bound):
        raise statement.error(f"{what} must be a finite number, not '{code.strip()[:40]}'.")
    return number
