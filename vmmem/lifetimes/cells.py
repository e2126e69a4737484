"""Parses the values in a file's cells. A wrong value raises ``ValueError`` with the cause."""

import contextlib
import re
from decimal import Decimal

LARGEST_NUMBER = 2**63 - 1

# Digits, perhaps in groups of three, and perhaps decimals that are all zero.
_WHOLE = re.compile(
    r"\+?(?P<digits>[0-9]+|[1-9][0-9]{0,2}"
    r"(?P<mark>[,. '\u2019\xa0\u202f])[0-9]{3}(?:(?P=mark)[0-9]{3})*)"
    r"(?:(?!(?P=mark))(?P<decimal_mark>[.,])0+)?"
)
_AMBIGUOUS = re.compile(r"\+?[1-9][0-9]{0,2}[.,][0-9]{3}")
_CAUSES = {
    r"": "is empty",
    r"[-\u2212][0-9].*": "is negative",
    r"\+?[0-9.,]+[eE][-+]?[0-9]+": "may have lost digits to its exponent; write it in full",
    r"\+?[0-9.,]*[.,][0-9]+": "is not a whole number",
}


class AmbiguousError(ValueError):
    """The cell's one comma or point could mark either a fraction or thousands."""


def quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "...")


def _without_exponent(text: str) -> str:
    """Write out a number such as 6.4E+01, if none of its digits can have been lost.

    ``numpy.savetxt`` writes every digit before the exponent, but a spreadsheet rounds 1048576 to
    1.05E+06. Text of that kind is returned unchanged, for the caller to refuse.
    """
    match = re.fullmatch(r"[0-9](?:\.([0-9]{1,40}))?[eE]\+?([0-9]{1,2})", text)
    if not match or len(match[1] or "") < int(match[2]):
        return text
    whole, _, decimals = f"{Decimal(text):f}".partition(".")
    return text if decimals.strip("0") else whole


def whole_number(column: str, cell: str) -> int:
    if len(cell) < 19 and cell.isascii() and cell.isdigit():
        return int(cell)
    text = _without_exponent(cell.strip())
    if _AMBIGUOUS.fullmatch(text):
        raise AmbiguousError(f"{column} {quoted(text)} could be a fraction or thousands")
    if match := _WHOLE.fullmatch(text):
        digits = re.sub("[^0-9]", "", match["digits"]).lstrip("0") or "0"
        if len(digits) <= 19 and int(digits) <= LARGEST_NUMBER:
            return int(digits)
        cause = "overflows 63 bits"
    else:
        causes = (cause for pattern, cause in _CAUSES.items() if re.fullmatch(pattern, text))
        cause = next(causes, "is not a number")
    raise ValueError(f"{column} {quoted(text)} {cause}" if text else f"{column} {cause}")


def decimal_mark_in(cell: str) -> str | None:
    """The decimal mark that a cell implies, given that :func:`whole_number` has accepted it."""
    if match := _WHOLE.fullmatch(cell.strip()):
        return match["decimal_mark"] or {",": ".", ".": ","}.get(match["mark"])
    return "." if "." in cell else None  # It has an exponent.


def check_hint(cell: str) -> None:
    if cell.strip() not in ("", "-1"):  # other tools write -1 for none
        # Hints are not used, so it does not matter which number is meant.
        with contextlib.suppress(AmbiguousError):
            whole_number("hint", cell)
