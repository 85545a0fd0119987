"""Dot products, and the sums of products that make a gradient, in tiles whose sums stay in registers."""

import itertools
from collections.abc import Sequence
from functools import cache

import numpy as np

from relode.compiler.llvm.ir import Vector, transposed
from relode.compiler.llvm.loops import SHARED, VECTOR, Access, Writer, nesting, strides_of
from relode.compiler.processor import LINE, REGISTER_BYTES, REGISTERS

# A tile's sums take three quarters of the registers, and its factors the rest.
SUM_REGISTERS, ROW_REGISTERS = 3 * REGISTERS // 4, REGISTERS // 8
MOST_ROWS = 8  # enough sums to hide a multiplication's latency
# A long product goes by this many terms at a time, whose factors then stay in the first-level cache.
TERMS_AT_A_TIME = 64
LINES_AHEAD = 2  # by which a walk along the rows of a matrix is prefetched
# A matrix with this many entries has outgrown the first-level cache.
LARGE_MATRIX = 2**14


def dot(writer: Writer, left: np.ndarray, right: np.ndarray, start: np.ndarray, target: np.ndarray) -> None:
    """target = Σₖ left·right + start. Several rows go side by side, to share loads and hide latency."""
    rows, terms = nesting([left[:, 0], right[:, 0], start, target]), nesting([left[0], right[0]])
    factors = [writer.access(factor.reshape(*rows, *terms)) for factor in (left, right)]
    ends = [writer.access(addresses.reshape(rows)) for addresses in (start, target)]
    with writer.outer([*factors, *ends], rows[:-1]) as inner:
        if writer.lanes > 1:
            _dot_of_block(writer, inner, rows[-1], terms)
        else:
            _dot_of_lone_sample(writer, inner, rows[-1], terms)


def accumulate(writer: Writer, targets: np.ndarray, left: np.ndarray, right: np.ndarray, lanes: int) -> None:
    """targets += left·right, where the targets have `lanes` lanes, onto which those of the factors are summed."""
    lengths = (1, *nesting([targets, left, right]))
    if strides_of(targets.reshape(lengths)) is None:
        factors = [writer.access(factor) for factor in (left, right)]
        with writer.function.loop(len(targets)) as index:
            values = [writer.load(writer.step(factor, index), 1) for factor in factors]
            _add(writer, writer.listed(targets, index).pointer, values, lanes)
        return
    accesses = [writer.access(addresses.reshape(lengths)) for addresses in (targets, left, right)]
    with writer.outer(accesses, lengths[:-2]) as inner:
        outer_product = _as_outer_product(inner, lengths[-2:]) if lanes == 1 < writer.lanes else None
        if outer_product:
            _add_matrix_product(writer, *outer_product)
        else:
            _add_entries(writer, inner, lengths[-2:], lanes)


def _register_lanes(writer: Writer) -> int:
    return REGISTER_BYTES // writer.function.dtype.itemsize


def _tile(writer: Writer, columns: int) -> tuple[int, int]:
    """The rows and columns of a tile of a result that has so many `columns`."""
    width = min(columns, ROW_REGISTERS * _register_lanes(writer))
    return min(SUM_REGISTERS // -(-width // _register_lanes(writer)), MOST_ROWS), width


def _dot_of_block(writer: Writer, accesses: list[Access], rows: int, terms: tuple[int, ...]) -> None:
    """A matrix product, whose columns are the lanes. The `accesses` are left, right, start and target."""
    *factors, _, target = accesses
    is_large = rows * terms[-1] >= LARGE_MATRIX
    if not is_large or len(terms) > 1 or terms[0] <= TERMS_AT_A_TIME:
        _tiles(writer, accesses, rows, terms, prefetches=is_large)
        return
    _tiles(writer, accesses, rows, (TERMS_AT_A_TIME,), prefetches=True)
    later = [writer.ahead(factor.turned(), TERMS_AT_A_TIME) for factor in factors]
    for here, count in writer.blocks(later, terms[0] - TERMS_AT_A_TIME, TERMS_AT_A_TIME):
        _tiles(
            writer, [*(factor.turned() for factor in here), target, target], rows, (count,), prefetches=True
        )


def _tiles(
    writer: Writer, accesses: list[Access], rows: int, terms: tuple[int, ...], prefetches: bool
) -> None:
    function, (height, width) = writer.function, _tile(writer, writer.lanes)

    def load(access: Access) -> Vector:
        return function.load(access.pointer, width, int(access.memory not in SHARED))

    for block, count in writer.blocks(accesses, rows, height):
        with function.loop(writer.lanes // width) as part:
            left, right, start, target = (
                access if access.memory in SHARED else access.at(function.moved(access.pointer, part, width))
                for access in block
            )
            if prefetches:
                _prefetch_next_tile(writer, (left, right), count, terms[-1])
            sums = [function.variable(width) for _ in range(count)]
            for row, total in enumerate(sums):
                function.store(load(writer.ahead(start, row)), total)
            with writer.outer([left.turned(), right.turned()], terms) as factors:
                if prefetches:
                    _prefetch_along_rows(writer, factors)
                load_once = cache(load)
                for row, total in enumerate(sums):
                    a, b = (load_once(writer.ahead(factor, row)) for factor in factors)
                    function.store(function.load(total, width) + a * b, total)
            for row, total in enumerate(sums):
                function.store(function.load(total, width), writer.ahead(target, row).pointer)


def _prefetch_next_tile(writer: Writer, factors: Sequence[Access], rows: int, terms: int) -> None:
    """Of a matrix whose terms are side by side. The processor foresees no jump to other rows."""
    line = LINE // writer.function.dtype.itemsize
    for factor in factors:
        if factor.memory in SHARED and factor.strides[0] > 1 and factor.strides[-1] == 1:
            for row in range(rows, 2 * rows):
                for term in range(0, terms, line):
                    writer.function.prefetch(factor.pointer, row * factor.strides[0] + term)


def _prefetch_along_rows(writer: Writer, factors: Sequence[Access]) -> None:
    """Of a transposed matrix, of which each term is in another line."""
    for factor in factors:
        if factor.memory in SHARED and factor.strides[0] == 1:
            writer.function.prefetch(factor.pointer, LINES_AHEAD * LINE // writer.function.dtype.itemsize)


def _dot_of_lone_sample(writer: Writer, accesses: list[Access], rows: int, terms: tuple[int, ...]) -> None:
    """The lanes hold a row's terms if those are side by side, and else neighbouring rows."""
    along_terms = terms[-1] >= VECTOR and all(factor.strides[-1] in (0, 1) for factor in accesses[:2])
    height = _tile(writer, VECTOR)[0]
    for here, count in writer.blocks(accesses, rows, height if along_terms else height * VECTOR):
        (_terms_in_lanes if along_terms else _rows_in_lanes)(writer, here, count, terms)


def _rows_in_lanes(writer: Writer, accesses: list[Access], rows: int, terms: tuple[int, ...]) -> None:
    function, (left, right, start, target) = writer.function, accesses
    parts = [(first, min(VECTOR, rows - first)) for first in range(0, rows, VECTOR)]
    sums = [function.variable(count) for _, count in parts]
    for total, (first, count) in zip(sums, parts, strict=True):
        function.store(writer.load(writer.ahead(start, first), count), total)
    with writer.outer([left.turned(), right.turned()], terms) as factors:
        load_once = cache(writer.load)
        for total, (first, count) in zip(sums, parts, strict=True):
            a, b = (load_once(writer.ahead(factor, first), count) for factor in factors)
            function.store(function.load(total, count) + a * b, total)
    for total, (first, count) in zip(sums, parts, strict=True):
        function.store(function.load(total, count), writer.ahead(target, first).pointer)


def _terms_in_lanes(writer: Writer, accesses: list[Access], rows: int, terms: tuple[int, ...]) -> None:
    function, (left, right, start, target) = writer.function, accesses
    sums = [function.variable(VECTOR) for _ in range(rows)]
    for total in sums:
        function.store(function.constant(0, VECTOR), total)
    with writer.outer([left.turned(), right.turned()], terms[:-1]) as inner:
        for factors, count in writer.blocks(inner, terms[-1], VECTOR):
            load_once = cache(writer.load)
            for row, total in enumerate(sums):
                a, b = (load_once(writer.beside(factor, row), count) for factor in factors)
                product = a * b
                if count < VECTOR:
                    product = product.shuffled([min(lane, count) for lane in range(VECTOR)])
                function.store(function.load(total, VECTOR) + product, total)
    for row, total in enumerate(sums):
        value = function.load(total, VECTOR).total() + writer.load(writer.ahead(start, row), 1)
        function.store(value, writer.ahead(target, row).pointer)


def _add_entries(writer: Writer, accesses: list[Access], lengths: tuple[int, ...], lanes: int) -> None:
    """One entry of the target after another. The `accesses` are the target and the two factors."""
    unit = writer.unit if accesses[0].strides[-1] == 1 else 1
    height = 1 if writer.lanes == 1 else max(SUM_REGISTERS * _register_lanes(writer) // writer.lanes, 1)
    for block, rows in writer.blocks(accesses, lengths[0], min(height, MOST_ROWS)):
        # Factors that stay the same along a row are loaded before it.
        kept = {
            (which, row): writer.load(writer.step(block[which], row), 1)
            for which in (1, 2)
            for row in range(rows)
            if unit == 1 and block[which].strides[1] == 0
        }
        for here, count in writer.blocks([access.turned() for access in block], lengths[1], unit):
            load_once = cache(writer.load)
            writer.prefetch_record(here[2])
            for row in range(rows):
                at = [writer.beside(access, row) for access in here]
                values = [kept.get((which, row)) or load_once(at[which], count) for which in (1, 2)]
                _add(writer, at[0].pointer, values, lanes * count)


def _add(writer: Writer, pointer: str, factors: Sequence[Vector], lanes: int) -> None:
    left, right = factors
    total = writer.function.load(pointer, lanes)
    if lanes == 1:
        total = total + (left * right).total()
    else:
        for first in range(0, left.width, lanes):
            part = range(first, first + lanes)
            total = total + left.shuffled(part) * right.shuffled(part)
    writer.function.store(total, pointer)


def _as_outer_product(
    accesses: list[Access], lengths: tuple[int, ...]
) -> tuple[list[Access], tuple[int, int]] | None:
    """The target, the factor of each row and that of each column, and the lengths; if the factors are such.

    The columns go into vectors, so they are the axis along which the target is contiguous, unless that is too short.
    """
    (target, *factors), (rows, columns) = accesses, lengths
    is_short = columns < min(rows, VECTOR)
    if is_short or (target.strides[0] == 1 and rows >= VECTOR):
        target, factors, rows, columns = target.turned(), [each.turned() for each in factors], columns, rows
    for of_row, of_column in (factors, factors[::-1]):
        if of_row.strides[1] == 0 and of_column.strides[0] == 0 and columns > 1:
            return [target, of_row, of_column], (rows, columns)
    return None


def _add_matrix_product(writer: Writer, accesses: list[Access], lengths: tuple[int, int]) -> None:
    """target[i, j] += Σ over the lanes of of_row[i]·of_column[j]."""
    function, (target, of_row, of_column), (rows, columns) = writer.function, accesses, lengths
    side = min(_register_lanes(writer), writer.lanes)
    height, width = _tile(writer, -(-columns // side) * side)
    panels = _panels(writer, of_column.turned(), columns, width)
    for (block, row_factors), count in writer.blocks([target, of_row], rows, height):
        for (tile, panel), used in writer.blocks([block.turned(), panels], columns, width):
            # Whole registers, though the last reaches past the columns: LLVM takes odd widths apart.
            parts = list(itertools.product(range(count), range(0, used, side)))
            places = [writer.ahead(writer.beside(tile, row), first).pointer for row, first in parts]
            sums = [function.variable(side) for _ in parts]
            for place, total in zip(places, sums, strict=True):
                function.store(function.constant(0, side), total)
                if rows * columns >= LARGE_MATRIX:
                    function.prefetch(place, 0)
            with function.loop(writer.lanes) as lane:
                by_column = function.moved(panel.pointer, lane, width)
                by_row = function.moved(row_factors.pointer, lane, int(of_row.memory not in SHARED))
                of_rows = [
                    function.load(function.moved(by_row, row, of_row.strides[0]), side, 0)
                    for row in range(count)
                ]
                of_columns = {
                    first: function.load(function.moved(by_column, first), side)
                    for first in range(0, used, side)
                }
                for (row, first), total in zip(parts, sums, strict=True):
                    function.store(function.load(total, side) + of_rows[row] * of_columns[first], total)
            for (_, first), place, total in zip(parts, places, sums, strict=True):
                added = function.load(total, side).shuffled(range(min(side, used - first)))
                function.store(
                    function.load(place, added.width, tile.strides[0]) + added, place, tile.strides[0]
                )


def _panels(writer: Writer, source: Access, columns: int, width: int) -> Access:
    """A copy of so many `columns`, with `width` of them side by side for one lane, then for the next, and so on."""
    function, side = writer.function, min(_register_lanes(writer), writer.lanes)
    copy = writer.access(writer.allocate(-(-columns // width) * width))
    for (columns_here, panel), used in writer.blocks([source, copy], columns, width):
        for (square, places), count in writer.blocks(
            [columns_here, panel._replace(strides=(1,))], used, side
        ):
            for column in range(count):
                writer.prefetch_record(writer.ahead(square, column))
            with function.loop(writer.lanes // side) as part:
                is_own = int(source.memory not in SHARED)
                first = square.at(function.moved(square.pointer, part, side * is_own))
                vectors = [function.load(writer.ahead(first, i).pointer, side, is_own) for i in range(count)]
                vectors += [function.constant(0, side)] * (side - count)
                place = function.moved(places.pointer, part, side * width)
                for lane, vector in enumerate(transposed(vectors)):
                    function.store(vector, function.moved(place, lane, width))
    return copy
