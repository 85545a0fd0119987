"""How a message names a setting: as the command's key, or for a caller in Python as the keyword."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_called_from_python = ContextVar("is_called_from_python", default=False)


@contextmanager
def python_names() -> Iterator[None]:
    """For a public function, as a block or a decorator. It concerns this thread alone."""
    token = _is_called_from_python.set(True)
    try:
        yield
    finally:
        _is_called_from_python.reset(token)


def for_caller(*, command: str, python: str) -> str:
    return python if _is_called_from_python.get() else command


def setting(key: str, value: int | str | list[str] | None = None) -> str:
    """As in data.hold=cubic, or hold="cubic". A value in capitals stands for the user's own, and gets no quotes."""
    keyword = key.rpartition(".")[2]
    if value is None:
        return for_caller(command=key, python=keyword)
    if isinstance(value, bool):
        return for_caller(command=f"{key}={str(value).lower()}", python=f"{keyword}={value}")
    if isinstance(value, int):
        return for_caller(command=f"{key}={value}", python=f"{keyword}={value}")
    if isinstance(value, list):
        quoted = ", ".join(f'"{name}"' for name in value)
        return for_caller(command=f"'{key}=[{','.join(value)}]'", python=f"{keyword}=[{quoted}]")
    is_placeholder = value.isalpha() and value.isupper() and value != "UTC"
    written = value if is_placeholder else f'"{value}"'
    command = f"'{key}={written}'" if " " in value else f"{key}={value}"
    return for_caller(command=command, python=f"{keyword}={written}")


def reading_remedy(command: str) -> str:
    """A sentence on how a file is to be read. Python has no keywords for that, since it has pandas."""
    return for_caller(command=command, python="Read or convert it with pandas, and pass the DataFrame.")


def more_steps() -> str:
    return for_caller(command="more solver.steps", python="more steps, as in solver=FixedStep(steps=…)")
