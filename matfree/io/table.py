"""Text tables as people save them: where the data start, what the columns are called, and their numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np

from matfree.errors import InputError
from matfree.io import dialect
from matfree.io.numerals import decimal_mark, is_missing, is_number, is_value, parse
from matfree.io.source import Source, listing, printable

_UNIT = re.compile(r"\s*[(\[].*[)\]]$")
_YEAR_AND_WORDS = re.compile(r"(?:19|20)\d\d [^\W\d]{3,} ")
_SUMMARIES = {"total", "totals", "grand total", "sum", "average"}
_FIXED_WIDTH = re.compile(r"[-+]?(\d\.\d{6,}[eEdD][-+]\d+)")


def key(name: str) -> str:
    """A column's name without what people do not count: letter case, spacing and a unit in brackets."""
    return " ".join(_UNIT.sub("", unicodedata.normalize("NFKC", name)).casefold().replace("_", " ").split())


@dataclass(frozen=True)
class Table:
    """Rows of text, all at least `width` cells long. `names` is empty if there is no header."""

    source: Source
    names: list[str]
    rows: list[list[str]]
    lines: list[int]
    width: int
    separator: str
    decimal: str | None

    @property
    def columns(self) -> range:
        """All but a row counter without a name, as pandas and R write one."""
        counts = self.width > 1 and self.names[:1] == [""] and self.rows[0][0] in ("0", "1")
        return range(int(counts), self.width)

    @property
    def titles(self) -> list[str]:
        return [(self.names[column] if self.names else "") or str(column + 1) for column in self.columns]

    def is_text(self, column: int) -> bool:
        """Whether a column holds words, and nothing that could be meant as a number."""
        cells = {row[column] for row in self.rows if not is_missing(row[column])}
        return bool(cells) and not any(map(is_value, cells))

    def find(self, name: str) -> int:
        """A column by its name, or by its number from 1."""
        found = [column for column, title in enumerate(self.names) if title == name]
        found = found or [column for column, title in enumerate(self.names) if key(title) == key(name)]
        if len(found) > 1:
            raise InputError(f"columns {found[0] + 1} and {found[1] + 1} are both called {name!r}. Give the number.")
        if not found and not (name.isdecimal() and 1 <= int(name) <= self.width):
            raise InputError(f"there is no column {name!r}. The columns are: {listing(self.titles)}.")
        return found[0] if found else int(name) - 1

    def place(self, row: int, column: int) -> str:
        title = f"'{printable(self.names[column])}'" if self.names and self.names[column] else column + 1
        return f"line {self.lines[row]}" + (f", column {title}" if self.width > 1 else "")

    def numbers(self, columns: Sequence[int], allow_missing: bool = False) -> np.ndarray:
        """The given columns of every row. A missing value is NaN if it is allowed."""
        cells = [row[column] for row in self.rows for column in columns]
        mark, values = self._mark(cells, columns), None
        if mark == "." and "_" not in "".join(cells):  # Python would read 1_0 as 10
            with suppress(ValueError):
                values = np.array(list(map(float, cells)))
        if values is None:
            values = np.array([parse(cell, mark) for cell in cells])
        for index in np.flatnonzero(~np.isfinite(values)).tolist():
            if not (allow_missing and is_missing(cells[index])):
                place = self.place(index // len(columns), columns[index % len(columns)])
                raise InputError(f"{place}: {_fault(cells[index], mark)}")
        return values.reshape(len(self.rows), len(columns))

    def _mark(self, cells: list[str], columns: Sequence[int]) -> str:
        mark = self.decimal or decimal_mark(cells) or decimal_mark(chain.from_iterable(self.rows))
        if mark:
            return mark
        doubtful = next((index for index, cell in enumerate(cells) if "," in cell and is_number(cell)), None)
        if doubtful is None:
            return "."
        if self.separator == ";" and not any("." in cell for cell in cells):  # semicolons go with decimal commas
            return ","
        raise InputError(
            f"{self.place(doubtful // len(columns), columns[doubtful % len(columns)])}: the comma in "
            f"'{cells[doubtful]}' may mark decimals or thousands. Pass --decimal comma or --decimal point "
            "(decimal=',' or '.')."
        )


def read_table(
    source: Source,
    *,
    known: Collection[str] = (),
    decimal: str | None = None,
    vector: bool = False,
    size: int | None = None,
) -> Table:
    """Parse a table. `known` names, and the one that `source` asks for, mark a row as the header."""
    lines, comments = dialect.read_lines(source.path)
    start = next((number for number, line in enumerate(lines, 1) if line.strip()), 0)
    above = [text for number, text in comments.items() if number < start and any(map(str.isalpha, text))]
    separator = dialect.find_separator(lines, above[-1] if above else "", decimal, vector and not source.name, size)
    headings = [key(line) for line in lines[: dialect.SAMPLE] if set(known) & set(key(line).split())]
    if separator == " " and any(name in known for name in headings[:1]) and "x" not in " ".join(headings).split():
        separator = "\t"  # a lone column of labels, which may hold spaces
    numbers, rows = [], []
    for number, row in dialect.split(lines, separator):
        numbers.append(number)
        rows.append(row)
    if not rows:
        raise InputError("the file holds no rows of data.")
    wanted = {key(name) for name in (*known, source.name or "") if name and not name.isdecimal()}
    header, first = _find_header(rows[: dialect.sample_size(lines)], wanted, separator)
    if separator == " " and first < len(rows) and _is_spoilt_value(rows[: first + 1], numbers):
        raise InputError(
            f"line {numbers[first - 1]}: is '{printable(' '.join(rows[first - 1]))}' a title or a value? "
            "Put # before a title."
        )
    if first == len(rows):
        raise InputError(f"there are no rows of data below line {numbers[-1]}{', only comments' * bool(comments)}.")
    names = [] if header is None else _names(rows[header], separator, rows[first])
    if not first and above:  # numpy.savetxt writes its header as a comment
        with suppress(InputError):
            names = _names(next(dialect.split(above[-1:], separator))[1], separator, rows[0])
            names = names if len(names) == len(_trimmed(rows[0])) else []
    numbers, rows = numbers[first:], rows[first:]
    width = _width(rows, numbers, names)
    if lines[-1].strip():
        _refuse_cut_number(rows, numbers[-1])
    if len(rows) > 1 and width > 1 and key(rows[-1][0]).rstrip(":") in _SUMMARIES:
        raise InputError(f"line {numbers[-1]} looks like a summary ('{rows[-1][0]}'), not an observation. Remove it.")
    return Table(source, names, rows, numbers, width, separator, decimal)


def _trimmed(row: list[str]) -> list[str]:
    return row[: max((place + 1 for place, cell in enumerate(row) if cell), default=1)]


def _is_word(cell: str) -> bool:
    return bool(cell) and not is_value(cell)


def _names(row: list[str], separator: str, below: list[str]) -> list[str]:
    """Where spaces separate, they also stand within a lone name, and before a unit."""
    if separator != " " or len(row) == len(below):
        return _trimmed(row)
    names: list[str] = []
    for word in row:
        if names and (len(below) == 1 or word.startswith(("(", "["))):
            names[-1] += f" {word}"
        else:
            names.append(word)
    return names


def _find_header(rows: list[list[str]], wanted: set[str], separator: str) -> tuple[int | None, int]:
    """The header's place among the first rows, if there is one, and that of the first row of data."""
    lower = rows[len(rows) // 2 :]
    with_values = [row for row in lower if any(map(is_value, row))]
    width = Counter(len(_trimmed(row)) for row in reversed(with_values or lower)).most_common(1)[0][0]
    counts = Counter(place for row in with_values for place, cell in enumerate(row) if is_value(cell))
    numeric = [place for place, count in counts.items() if 2 * count >= len(with_values) and place < width]

    def is_text(row: list[str]) -> bool:
        cells = [row[place] for place in numeric if place < len(row)]
        if len(row) != width and ((0 in numeric and _is_word(row[0])) or _YEAR_AND_WORDS.match(" ".join(row))):
            return True  # a title such as "Survey 2024" or "2024 survey of wells"
        if len(rows) == 2 and sum(map(_is_word, cells)) > 1:
            return True  # a title that happens to be as long as the one row below it
        return not any(map(is_value, cells)) and (any(cells) or len(row) == 1 < width)

    def is_clean(row: list[str]) -> bool:
        return width <= len(row) <= max(map(len, lower)) and all(is_value(row[place]) for place in numeric)

    end = next((place for place, row in enumerate(rows) if numeric and is_clean(row)), len(rows))
    matches = [len(wanted.intersection(map(key, _names(row, separator, rows[-1])))) for row in rows]
    named = next((place for place, count in enumerate(matches) if count and is_text(rows[place])), 0)
    if named > end and not any(matches[:end]) and all(any(map(_is_word, row)) for row in rows[:named]):
        end = named + 1  # notes such as "Year,2024" stand above the header
    texts = [place for place in range(end) if is_text(rows[place])] if numeric else []
    if any(matches[:end]):
        header = max(range(end), key=lambda place: (matches[place], place in texts, place if numeric else -place))
        below = [cell for row in rows[header + 1 : header + 2] for cell in row if cell]
        return header, header + 1 + bool(below and all(_UNIT.match(cell) and not is_value(cell) for cell in below))
    if not numeric and len(rows) > 1 and width > 1 and separator != " ":
        return 0, 1  # columns of text make sense only with names
    if not texts:
        return None, 0
    full = [place for place in texts if len(_names(rows[place], separator, rows[-1])) == width]
    return (full[-1] if full else None), texts[-1] + 1


def _is_spoilt_value(rows: list[list[str]], lines: list[int]) -> bool:
    """Whether the line just above the first data, the last of `rows`, reads like ``about 1.5``."""
    if len(rows) < 2 or lines[len(rows) - 1] - lines[len(rows) - 2] > 1:
        return False
    _, *rest = rows[-2]
    could_be_title = len(rows) == 2 and len(rest) == 1 and rest[0].isdecimal()  # as in "Survey 2024"
    return len(rest) == len(rows[-1]) and all(map(is_number, rest)) and not could_be_title


def _width(rows: list[list[str]], lines: list[int], names: list[str]) -> int:
    """The number of columns. A row with more or fewer would shift its values, so it is refused."""
    lengths = Counter(map(len, rows))
    width, shortest = len(names) or lengths.most_common(1)[0][0], min(lengths)
    while not names and width > 1 and not any(row[width - 1] for row in rows if len(row) >= width):
        width -= 1
    if shortest < width or max(lengths) > width:
        for line, row in zip(lines, rows, strict=True):
            if len(row) < width or any(row[width:]):
                found = len(row) if len(row) < width else len(_trimmed(row))
                raise InputError(
                    f"line {line} has {found} cell{'s' * (found > 1)} ({listing(row)}), but "
                    f"{'the header has' if names else 'most lines have'} {width}."
                )
    return width


def _refuse_cut_number(rows: list[list[str]], line: int) -> None:
    """Where a program wrote every number at one width, a shorter last one without a line end was cut off."""
    *before, last = [row[-1] for row in rows[-20:]] if len(rows) > 1 else rows[0][-20:]
    widths = {len(match[1]) if (match := _FIXED_WIDTH.fullmatch(cell)) else 0 for cell in before}
    if len(before) > 1 and len(widths) == 1 and is_number(last) and len(last.lstrip("+-")) < min(widths):
        raise InputError(f"line {line}: the file seems cut short within '{last}'. If it is whole, add a line end.")


def _fault(cell: str, mark: str) -> str:
    if is_missing(cell):
        found = f"'{cell}' marks a missing value" if cell else "the cell is empty"
        return f"{found}. Missing observations are left out only with --drop-missing (drop_missing=True)."
    if is_number(cell) and np.isnan(parse(cell, mark)):
        return f"'{printable(cell)}' does not fit the table's decimal {'point' if mark == '.' else 'comma'}."
    advice = " Save the file as UTF-8." if "\ufffd" in cell else ""
    return f"'{printable(cell)}' is not a finite number.{advice}"
