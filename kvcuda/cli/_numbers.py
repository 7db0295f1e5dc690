"""Numbers as spreadsheets save them, with a point or a comma as the decimal mark."""

import re
import reprlib
from collections.abc import Iterable

# All three tables are by decimal mark.
_THOUSANDS_SEPARATORS = {".": ",' \u00a0\u202f\u2019", ",": ".' \u00a0\u202f\u2019"}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(?:\d*|[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+)"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, separators in _THOUSANDS_SEPARATORS.items()
}
_TO_PYTHON = {
    mark: str.maketrans(mark, ".", separators) for mark, separators in _THOUSANDS_SEPARATORS.items()
}
LARGEST = 1e20


def read_number(text: str, name: str, mark: str) -> float:
    if _NUMBER[mark].fullmatch(text):
        if abs(value := float(text.translate(_TO_PYTHON[mark]))) <= LARGEST:
            return value
        raise ValueError(f"{name} is {reprlib.repr(text)}, but the limit is {LARGEST:g}")
    if any(pattern.fullmatch(text) for pattern in _NUMBER.values()):
        raise ValueError(
            f"{name} is {reprlib.repr(text)}, but the file's decimal mark is {mark!r}; "
            "a spreadsheet that expects the other mark changes numbers, so use the original file"
        )
    raise ValueError(f"{name} is {reprlib.repr(text)}, but must be a number")


def find_decimal_mark(figures: Iterable[str], delimiter: str) -> str:
    """A file's decimal mark, from its first figure that can be read with only one of the marks.

    A figure like 1,234 can be read with either. If the file has no better one, guess from the
    delimiter and the other figures, or raise.
    """
    unclear: dict[str, str] = {}
    has_integer = False
    for text in figures:
        fitting = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]
        if len(fitting) == 1:
            return fitting[0]
        marks = [mark for mark in fitting if mark in text]
        unclear.update(dict.fromkeys(marks, text))
        has_integer |= bool(fitting) and not marks
    usual = "," if delimiter == ";" else "."
    if not unclear:
        return usual
    mark, example = unclear.popitem()
    # kvcuda writes three decimals, so a mark that every figure has is the decimal one.
    if not unclear and (not has_integer or (mark == usual and delimiter in ",;")):
        return mark
    raise ValueError(
        f"{example} could have a decimal mark or a thousands separator; "
        "say which the file's decimal mark is, with --decimal . or --decimal ,"
    )
