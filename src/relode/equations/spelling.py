"""Text as people type it, made into statements and syntax trees. Nothing is ever run as Python."""

import ast
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from relode import limits
from relode.errors import InputError

SYMBOLS = {
    "−": "-",
    "–": "-",
    "‐": "-",
    "‑": "-",
    "×": "*",
    "·": "*",
    "⋅": "*",
    "∗": "*",
    "÷": "/",
    "^": "**",
}
SYMBOLS |= {"′": "'", "’": "'", "ʹ": "'", "´": "'", "″": "''", '"': "''", "∼": "~", "∈": " in ", "∞": "inf"}
SYMBOLS |= {"≤": "<=", "≥": ">=", "≠": "!=", "\ufeff": "", "\u200b": ""}
POWERS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
KEYWORDS = ("if", "else", "and", "or", "not")
NAME = r"(?:`[^`]+`|[^\W\d][\w\u0300-\u036f]*)"
_TOKEN = re.compile(
    rf"((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)|({NAME}'*)|(\*\*|[<>=!]=|[-+*/(),<>])|(\S)", re.S
)
_BEGINNING = re.compile(rf"(?:{NAME}'*\s*(?:\([^()]*\))?|d\S+\s*/\s*dt\S*)\s*(?:=(?!=)|~|\+=)")
_LABEL = r"""(?:["“„][^"“”`]*["”“]|['‘][^'’`]*['’])"""
_COMPARISON = r"\s*(==|!=|≠)\s*"
# The last choice passes over other names whole, so that nothing within backticks is taken for a label.
_WITH_A_LABEL = re.compile(rf"({NAME}){_COMPARISON}({_LABEL})|({_LABEL}){_COMPARISON}({NAME})|{NAME}['\"’]*")
_LABEL_TEST = re.compile(r'(.+?) == "(.*)"')
HINTS = {
    "=": "Write one definition on each line, and compare with ==.",
    "[": "Group with round brackets.",
    "{": "Group with round brackets.",
    "`": "Close the backtick.",
    "'": "A prime follows a state's name directly. Quote a column's name with backticks.",
}


class Statement(NamedTuple):
    line: int
    text: str
    source: str = "the equations"

    def error(self, message: str) -> InputError:
        shown = self.text if len(self.text) <= 60 else f"{self.text[:59]}…"
        return InputError(f"Line {self.line} of {self.source} ({shown}): {message}")


def statements(text: str) -> list[Statement]:
    """Without comments. A statement goes on in the next line if a bracket is open or an operator joins them."""
    if len(text) > limits.EQUATION_TEXT:
        raise InputError(
            f"The equations have {len(text):,} characters; the limit is {limits.EQUATION_TEXT:,}."
        )
    found: list[Statement] = []
    for line, own in enumerate(unicodedata.normalize("NFC", text).splitlines(), start=1):
        for part in _parts(own):
            before = found[-1].text if found else ""
            is_open = before.count("(") > before.count(")") or before.endswith((*"+-*/=,", " else"))
            if before and not _BEGINNING.match(part) and (is_open or part.startswith((*"+-*/", "else "))):
                found[-1] = found[-1]._replace(text=f"{before} {part}")
            else:
                found.append(Statement(line, part))
            if len(found[-1].text) > limits.STATEMENT:
                raise found[-1].error(f"it is longer than {limits.STATEMENT:,} characters. Name parts of it.")
    return found


def _parts(line: str) -> Iterator[str]:
    """The line's statements, in plain symbols except within backticks."""
    parts = [""]
    for piece in re.split(r"(`[^`]*`|[#;])", _WITH_A_LABEL.sub(_as_a_name, line)):
        if piece == "#":
            break
        if piece == ";":
            parts.append("")
        elif piece.startswith("`") and piece.endswith("`"):
            parts[-1] += piece
        else:
            plain = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda found: f"^{found[0].translate(POWERS)} ", piece)
            parts[-1] += re.sub(r"\s+", " ", plain.translate(str.maketrans(SYMBOLS)))
    return filter(None, (part.strip() for part in parts))


def _as_a_name(found: re.Match[str]) -> str:
    """A comparison with a label becomes the name of a column that is 1 where it holds, and 0 elsewhere."""
    name, sign, label = found.group(1, 2, 3) if found[1] else found.group(6, 5, 4)
    if not name:
        return found[0]
    test = f'`{bare(name)} == "{label[1:-1]}"`'
    return test if sign == "==" else f"(1 - {test})"


def label_test(name: str) -> tuple[str, str] | None:
    """The column and the label, if the name stands for their comparison."""
    found = _LABEL_TEST.fullmatch(name)
    return (found[1], found[2]) if found else None


def column_of(name: str) -> str:
    """The column from which the values of a name come."""
    test = label_test(name)
    return test[0] if test else name


def bare(name: str) -> str:
    return name.replace("`", "")


def parse_expression(code: str, statement: Statement) -> ast.expr:
    """Names are hidden from Python's parser, so any word can be one, `lambda` included."""
    names: list[str] = []
    tokens: list[str] = []
    depth, after_operand = 0, ""
    for number, name, operator, other in _TOKEN.findall(code):
        if other:
            raise statement.error(f"{other!r} has no meaning here. {HINTS.get(other, '')}".strip())
        is_name = bool(name) and name not in KEYWORDS
        if after_operand and (number or is_name or (operator == "(" and after_operand != "name")):
            raise statement.error(
                f"an operator is missing before '{number or name or operator}'. Multiply with *."
            )
        depth += (operator == "(") - (operator == ")")
        if depth > limits.BRACKETS:
            raise statement.error(f"brackets are nested more than {limits.BRACKETS} deep. Name parts of it.")
        if number and float(number) == float("inf"):
            raise statement.error(f"{number[:20]} is too large a number.")
        tokens.append(f"n{len(names)}" if is_name else repr(float(number)) if number else name or operator)
        names += [bare(name)] * is_name
        after_operand = "name" if is_name else "value" if number or operator == ")" else ""
    if depth:
        raise statement.error("its round brackets do not pair up.")
    try:
        tree = ast.parse(" ".join(tokens), mode="eval").body
    except SyntaxError:
        remedy = (
            "Write a choice as: a if condition else b." if "if" in tokens else "Look for a missing operand."
        )
        raise statement.error(f"'{code.strip()[:40]}' is not an expression. {remedy}") from None
    except (RecursionError, MemoryError):
        tree = None
    level: list[ast.AST] = [] if tree is None else [tree]
    for _ in range(limits.NESTING):
        for node in level:
            if isinstance(node, ast.Name):
                node.id = names[int(node.id[1:])]
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level or tree is None:
        raise statement.error(f"operations are nested more than {limits.NESTING} deep. Name parts of it.")
    return tree
