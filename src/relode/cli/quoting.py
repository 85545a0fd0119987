"""Inner quotes for the paths and names that Hydra's grammar would refuse, or read as something else."""

import os
import re

from hydra.core.override_parser.types import Quote, QuotedString

from relode.cli.commands import CONFIG_DIR, key_of
from relode.data.paths import absolute

PATHS = (
    *("data.path", "field.path", "model.start", "run", "resume", "input", "output"),
    *("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir"),
)
NAMES = ("data.time", "data.inputs", "data.outputs", "data.target", "data.group", "data.long", "data.sheet")
# One value of a list or a sweep: a quoted one, or a bare one without the spaces around it.
_VALUE = re.compile(r"""(["'])(?:\\.|(?!\1).)*\1|(?! )(?:\$\{[^}]*\}|[^,\[\]()"'])+(?<! )""")
_NUMBER = re.compile(r"(?i)[+-]?(?:[\d_]+\.?[\d_]*|\.[\d_]+)(?:e[+-]?[\d_]+)?|[+-]?inf|nan|true|false")
_POSITION = re.compile(r"[+-]?(?:0|[1-9]\d*)")


def as_typed(words: list[str]) -> list[str]:
    """The command's words, such that `~/a.csv` is a path and `2024_01` stays 2024_01 instead of 202401."""
    return [_as_typed(word, before) for word, before in zip(words, ["", *words], strict=False)]


def _as_typed(word: str, before: str) -> str:
    key, sign, value = word.partition("=")
    if before in (CONFIG_DIR, "-cd"):
        return os.path.expanduser(word)  # noqa: PTH111 (any other word stays as it is)
    if key == CONFIG_DIR:
        return key + sign + os.path.expanduser(value)  # noqa: PTH111
    if key_of(word) == "data.where" and value != "null" and value[:1] not in ("", '"', "'"):
        return key + sign + QuotedString(value, Quote.single if '"' in value else Quote.double).with_quotes()
    if key_of(word) not in (*PATHS, *NAMES) or "range(" in value:
        return word
    return key + sign + _VALUE.sub(lambda found: _quoted(found[0], key_of(word) in PATHS), value)


def _quoted(value: str, is_path: bool) -> str:
    is_misread = _NUMBER.fullmatch(value) and not _POSITION.fullmatch(value)
    if value[0] in "\"'" or not ("~" in value or is_misread):
        return value
    if is_path and re.match(r"~[^/\\]", value):  # Another user's home, or a file of that name.
        value = absolute(value)
    return QuotedString(value, Quote.double).with_quotes()
