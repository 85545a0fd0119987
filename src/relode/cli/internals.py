"""What the command needs of Hydra beyond its public interface. tests/test_internals.py says when one has moved."""

from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser

__all__ = [
    "BasicSweeper",
    "Callbacks",
    "ConfigLoaderImpl",
    "Hydra",
    "check_searchable",
    "create_config_search_path",
    "get_args_parser",
    "unchecked_help",
]


@contextmanager
def unchecked_help() -> Iterator[None]:
    """For building Hydra's parser. From Python 3.14 on, argparse refuses one of its help texts, which is no str."""
    ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del ArgumentParser._check_help  # type: ignore[attr-defined]


def check_searchable(override: str) -> None:
    """Raises what Optuna's sweeper, an optional plugin, would raise at this override."""
    from hydra_plugins.hydra_optuna_sweeper._impl import create_params_from_overrides

    create_params_from_overrides([override])
