"""What the kernels need of Numba beyond its public interface. tests/test_internals.py says when one has moved."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from numba import types
from numba.core import cgutils, compiler
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.serialize import dumps
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

__all__ = [
    "NO_REFERENCE_COUNTS",
    "Cache",
    "call_part",
    "cgutils",
    "define_part",
    "dumps",
    "type_operator",
    "use_cache",
]

NO_REFERENCE_COUNTS = {"_nrt": False}


class _Unfinished(JITCodeLibrary):
    """Code that is only ever linked into a kernel. Numba would optimise it and emit machine code, again at
    every level of nesting, which is most of the time that compiling takes."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@cache
def _compile(function: Callable[..., Any], kinds: tuple[types.Type, ...], inline: bool) -> Any:
    flags: Any = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.nrt, flags.error_model, flags.forceinline = False, "numpy", inline
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _Unfinished(target.codegen(), function.__name__)
    return compiler.compile_internal(typing, target, library, function, kinds, None, flags, {})


def define_part(function: Callable[..., Any], inline: bool) -> None:
    """Let compiled code call `function`."""

    class Template(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: Any, _: Any) -> Any:
            return _compile(function, tuple(map(types.unliteral, arguments)), inline).signature

    infer_global(function, types.Function(Template))

    @lower_builtin(function, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        compiled = _compile(function, signature.args, inline)
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, signature, arguments)


def call_part(context: Any, builder: Any, function: Callable[..., Any], kinds: Any, values: Any) -> None:
    """From a function of LLVM's that is none of Numba's, and so passes no error on."""
    compiled = _compile(function, tuple(map(types.unliteral, kinds)), False)
    context.add_linking_libs([compiled.library])
    context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)


def type_operator(operator: Callable[..., Any], result: Callable[..., Any]) -> None:
    """`result` gives the type of the operator's value from those of its operands, or None for others' types."""

    @infer_global(operator)
    class Template(AbstractTemplate):
        def generic(self, arguments: Any, _: Any) -> Any:
            kind = result(*arguments)
            return kind(*arguments) if kind else None


class Cache(FunctionCache):
    """Numba's cache of one function, which `load`s and `save`s by key in `files(folder, name)`."""

    def __init__(self, function: Callable[..., Any], files: Callable[[str, str], Any]) -> None:
        super().__init__(function)
        self._cache_file = files(self.cache_path, self._impl.filename_base)


def use_cache(jitted: Any, kept: Cache, wrapper: Callable[[Callable[[Any], Any], Any], Any]) -> None:
    """`wrapper(load_or_compile, signature)` then answers the first call with each signature."""
    jitted._cache, jitted.compile = kept, partial(wrapper, jitted.compile)
