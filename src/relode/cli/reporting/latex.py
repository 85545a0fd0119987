"""A summary as booktabs tables, for `\\input` into a paper."""

import re
import unicodedata

from relode.cli.reporting.rows import INAPPLICABLE, Row
from relode.cli.reporting.summary import Summary, mean_and_spread
from relode.cli.terminal import printable

# The braces end a command's name, and keep a bracket or a star after a row's end from becoming its argument.
ESCAPES = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "`": r"\textasciigrave{}",
}
GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"


def booktabs(summary: Summary) -> str:
    """A `tabular` for each task. The best mean is bold."""
    return "% Needs \\usepackage{booktabs}.\n" + "\n".join(map(_tabular, summary.parts))


def _tabular(summary: Summary) -> str:
    has_failures = bool(summary.unfinished)
    headings = [*summary.varied, *(["finished"] if has_failures else []), *summary.shown]
    alignment = "l" * len(summary.varied) + "r" * (len(headings) - len(summary.varied))
    lines = [f"\\begin{{tabular}}{{{alignment or 'l'}}}", r"\toprule"]
    if summary.task:
        lines.append(f"\\multicolumn{{{max(len(headings), 1)}}}{{l}}{{{_text(summary.task)}}} \\\\")
    lines += [_line([_text(heading) for heading in headings]), r"\midrule"]
    best = summary.best if len(summary.rows) > 1 else None
    for row in summary.rows:
        cells = [_text(row.shown(key)) for key in summary.varied]
        cells += [f"{len(row.finished)} of {len(row.runs)}"] if has_failures else []
        cells += [_number(row, key, is_bold=row is best and key == summary.metric) for key in summary.shown]
        lines.append(_line(cells))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _line(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _text(name: str) -> str:
    """Two hyphens would become a dash."""
    return re.sub("-(?=-)", "-{}", "".join(map(_letter, printable(name)))).replace(INAPPLICABLE, "--")


def _letter(letter: str) -> str:
    """pdfLaTeX has Greek letters only in formulas, and of the capitals only those that differ from Latin ones."""
    found = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(letter, ""))
    if not found or letter not in GREEK:
        return ESCAPES.get(letter, letter)
    name = found[2].lower().replace("lamda", "lambda")
    return f"$\\{name.capitalize() if found[1] == 'CAPITAL' else name}$"


def _number(row: Row, metric: str, is_bold: bool) -> str:
    parts = [re.sub(r"e\+?(-?)0*(\d+)", r" \\cdot 10^{\1\2}", text) for text in mean_and_spread(row, metric)]
    if not parts:
        return "--"
    if isinstance(row.values(metric)[0], bool):
        return parts[0]
    if is_bold:
        parts[0] = f"\\mathbf{{{parts[0]}}}"
    return "$" + r" \pm ".join(parts) + "$"
