"""Which of a file's first rows names the columns, and where the data begin."""

from collections import Counter
from itertools import pairwise

import numpy as np

from relode.data.files.cells import is_value, is_word, shown, spells
from relode.data.files.grid import Grid
from relode.errors import InputError
from relode.naming import reading_remedy

_UNIT = (
    r"[\[(].*[\])]|:?-+:?|%|°.*|deg ?[cf]?|[kmcnµμu]?(?:m|s|g|l|v|a|n|w|j|k|hz|pa|mol|bar|rad)[23²³]?"
    r"|sec|min|h|hr|rpm|ppm|(?:second|minute|hour|day|year|volt|meter|metre)s|[a-zµμ]+/[a-z0-9^²³]+"
)


class Head:
    """The first rows that are not empty. Rows are counted among these."""

    def __init__(self, grid: Grid, indices: np.ndarray) -> None:
        self.grid, self.indices = grid, indices[:200]
        rows = [grid.row(index) for index in self.indices]
        later = self.indices[len(rows) // 2 :]
        self.length = Counter(grid.length[later].tolist()).most_common(1)[0][0]
        self.width = min(int(grid.reach[later].max()), self.length)
        self.rows = [row + [""] * (self.width - len(row)) for row in rows]
        # The first 50 columns tell enough, and keep a wide file quick.
        positions = range(min(self.width, 50))
        columns = [[row[position] for row in self.rows[len(rows) // 2 :]] for position in positions]
        self.numeric = [
            position
            for position, cells in enumerate(columns)
            if sum(map(is_value, cells)) >= max(sum(map(is_word, cells)), 1)
        ]
        self.textual = [position for position in positions if position not in self.numeric]

    def filled(self, row: int) -> list[str]:
        return [cell for cell in self.rows[row] if cell]

    def words(self, row: int) -> int:
        """How many words the row has in columns of numbers or dates."""
        return sum(is_word(self.rows[row][position]) for position in self.numeric)

    def values(self, row: int) -> int:
        return sum(is_value(self.rows[row][position]) for position in self.numeric)

    def recurs(self, row: int) -> bool:
        """Whether one of the row's words comes again further down its column, as labels do."""
        return any(
            is_word(cell := self.rows[row][position]) and cell in [r[position] for r in self.rows[row + 1 :]]
            for position in self.textual
        )

    def fits(self, row: int) -> bool:
        index = self.indices[row]
        return bool(self.grid.length[index] >= self.width and self.grid.reach[index] <= self.length)

    def is_title(self, row: int) -> bool:
        return self.width > 1 and len(self.filled(row)) == 1 and not self.rows[row][self.width - 1]

    def is_detail(self, row: int) -> bool:
        """Whether the row could be a title, or a name and a value such as `Rate,100`."""
        cells = self.filled(row)
        is_pair = len(cells) == 2 and is_word(cells[0]) and (self.width > 2 or 0 in self.numeric)
        return is_pair or self.is_title(row) or not self.fits(row)

    def is_units(self, row: int) -> bool:
        if not 0 < row < len(self.rows) - 1 or len(self.filled(row - 1)) < len(self.filled(row)):
            return False
        if self.recurs(row) or not any(self.rows[row][position] for position in self.numeric):
            return False
        return all(spells(_UNIT, cell) for cell in self.filled(row))

    def named_row(self) -> int | None:
        """The fullest row above the data that has words over the numbers."""
        candidates: list[int] = []
        for row in range(len(self.rows)):
            if self.words(row) > self.values(row) or not self.numeric:
                if not self.is_title(row) and not (candidates and self.is_units(row)):
                    candidates.append(row)
                    if not self.numeric and self.fits(row) and not self.is_detail(row):
                        return None if self.recurs(row) and len(self.rows) > 2 else row
            elif self.values(row) and not self.is_detail(row):
                break
        scores = {
            row: (self.fits(row), not self.filled(row)[0].endswith(":"), len(set(self.filled(row))))
            for row in candidates
        }
        best = [row for row in candidates if scores[row] == max(scores.values())]
        # Of two such rows together, the second holds units or a spoilt first sample.
        if (len(best) == 2 and self.indices[best[1]] == self.indices[best[0]] + 1) or not self.numeric:
            return best[0] if best else None
        return best[-1] if best else None

    def first_row(self) -> int:
        """The first row that is not a title."""
        rows = range(len(self.rows))
        return next((r for r in rows if self.values(r) or (self.fits(r) and not self.is_title(r))), 0)

    def may_be_names(self, row: int) -> bool:
        """Whether a row with numbers could still be a header: `time,1,2`, `0,1,2` or `class,400,410`."""
        if self.words(row) or (self.width > 2 and self.rows[row] == [str(n) for n in range(self.width)]):
            return True
        cells = [self.rows[row][position] for position in self.numeric]
        if len(cells) < 2 or not all(cell.isdecimal() for cell in cells) or self.recurs(row):
            return False
        below = [r[position] for r in self.rows[row + 1 : row + 4] for position in self.numeric]
        steps = {int(right) - int(left) for left, right in pairwise(cells)}
        if self.width > 2 and len(steps) == 1 and min(steps) > 0 and below and all("." in c for c in below):
            return True
        counts = [Counter(r[position] for r in self.rows[row + 1 :]) for position in self.textual]
        return any(len(count) and min(count.values()) > 1 and "" not in count for count in counts)


def find_header(grid: Grid, indices: np.ndarray, wanted: bool | None) -> tuple[int | None, int]:
    """The header's place among `indices`, if there is one, and the first data row's."""
    head = Head(grid, indices)
    header = None if wanted is False else head.named_row()
    start = head.first_row()
    if header is None and wanted is not False:
        numbered = ["", *map(str, range(head.width - 1))]
        if (wanted and not grid.comment_names) or (head.width > 1 and head.rows[start] == numbered):
            header = start
        elif not grid.comment_names and head.may_be_names(start):
            raise InputError(
                f"Cannot tell whether {grid.places(indices[start])}, {shown(*head.rows[start])}, holds names "
                f"or data. {reading_remedy('Set data.header=true or data.header=false.')}"
            )
    if skipped := (start if header is None else header):
        more = f" and the {skipped - 1} below it" if skipped > 1 else ""
        grid.notes.append(f"Skipped {grid.places(indices[0])}, {shown(*head.rows[0])},{more} as a title.")
    if header is None:
        return None, start
    start = header + 1
    is_bare = start < len(head.rows) - 1 and not head.values(start)
    if is_bare and (head.is_units(start) or (head.words(start) > 1 and not head.recurs(start))):
        grid.notes.append(f"Skipped {grid.places(indices[start])}, {shown(*head.rows[start])}, as units.")
        start += 1
    return header, start
