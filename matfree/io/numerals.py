"""Numbers as people and programs write them in a table."""

import math
import re
from collections.abc import Iterable

_EXPONENT = r"(?:[eEdD][-+−]?\d+)?"
_GAPS = "\u00a0\u202f\u2009'’"  # between thousands


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}{_GAPS}]\d{{3}})+)"
    return re.compile(rf"[-+−]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+){_EXPONENT}")


_NUMBERS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN = {
    ".": str.maketrans("dD−", "ee-", "," + _GAPS),
    ",": str.maketrans("dD−,", "ee-.", "." + _GAPS),
}
_MISSING = {
    "",
    "nan",
    "-nan",
    "+nan",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "<na>",
    "null",
    "none",
    "missing",
    "-",
    "--",
    "?",
    ".",
}
# What stands where a number was meant, and so must never pass for a heading.
_FAILED = re.compile(r"[-+−(<>~≈=$€*.,\s]*(?:[Ol]?[.,]?\d(?!.*[^\W\d]{4})|\*+$|(?i:inf|infinity)$)|#[A-Z#]")

DECIMAL_COMMA = re.compile(rf"[-+−]?(?:\d+|[1-9]\d{{0,2}}(?:[.{_GAPS}]\d{{3}})+),\d+{_EXPONENT}")
SPREADSHEET_ERROR = re.compile(r"#(?:N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBERS.values())


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_value(cell: str) -> bool:
    """Whether a cell is a number or a visible attempt at one, such as ``n/a``, ``1.2.3`` or ``<0.5``."""
    return bool(cell) and (is_number(cell) or is_missing(cell) or bool(_FAILED.match(cell)))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first number that can be read in one way only, unlike ``12`` and ``1,234``."""
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
    return None


def parse(cell: str, mark: str) -> float:
    """The number, or NaN if the cell holds none with this decimal mark."""
    return float(cell.translate(_PLAIN[mark])) if _NUMBERS[mark].fullmatch(cell) else math.nan
