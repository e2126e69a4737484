"""Reads JSON one member at a time.

Parsing a whole header at once could build gigabytes of objects before any of them was checked, and
could not say which tensor a mistake belongs to. Every method raises ValueError for bad text.
"""

import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any

# Far more than a tensor's description needs, even with 64 dimensions on indented lines.
SMALL_VALUE_CHARACTERS = 4096

_SPACE = "[ \t\n\r]*"
_PUNCTUATION = re.compile(f"{_SPACE}([{{}}:,]?){_SPACE}")

_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxlist, _brief.maxstring = 1, 16, 200


def shown(value: object) -> str:
    """A value from a file, for a message: short, and with its control characters escaped."""
    return _brief.repr(value)


def without_duplicates(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """An ``object_pairs_hook``. Without one, the last of two equal keys silently wins."""
    unique = dict(members)
    if len(unique) < len(members):
        for key, _ in members:
            if key not in unique:
                raise ValueError(f"the key {shown(key)} appears twice")
            del unique[key]
    return unique


_decode = json.JSONDecoder(object_pairs_hook=without_duplicates).raw_decode


class JsonCursor:
    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0

    def members(self) -> Iterator[str]:
        """Yield the keys of an object. After each, the caller must read its value."""
        self._take_one_of("{")
        if self.skip("}"):
            return
        while True:
            key = self.string()
            self._take_one_of(":")
            yield key
            if self._take_one_of(",", "}") == "}":
                return

    def string(self) -> str:
        if not self._text.startswith('"', self._position):
            raise self._unexpected("a string")
        value, self._position = _decode(self._text, self._position)
        # JSON's escapes can spell half of a surrogate pair, which no one could print or save.
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise ValueError(f"{shown(value)} is not valid Unicode")
        return str(value)

    def small_value(self) -> Any:
        part = self._text[self._position : self._position + SMALL_VALUE_CHARACTERS]
        try:
            value, length = _decode(part)
        except RecursionError:
            raise ValueError("its description is nested too deeply") from None
        except json.JSONDecodeError as error:
            raise ValueError(
                f"its description is not JSON of at most {SMALL_VALUE_CHARACTERS:,} characters "
                f"({error.msg}: character {self._position + error.pos:,})"
            ) from None
        self._position += length
        return value

    def skip(self, word: str) -> bool:
        """Move past a word if it comes next, and return whether it did."""
        found = self._text.startswith(word, self._position)
        self._position += len(word) if found else 0
        return found

    def end(self) -> None:
        self._take_one_of("")
        if self._position < len(self._text):
            raise self._unexpected("the end")

    def _take_one_of(self, *marks: str) -> str:
        match = _PUNCTUATION.match(self._text, self._position)
        assert match  # every part of the pattern is optional
        if (mark := match[1]) not in marks:
            self._position = match.start(1)
            raise self._unexpected(" or ".join(repr(mark) if mark else "the end" for mark in marks))
        self._position = match.end()
        return mark

    def _unexpected(self, expected: str) -> ValueError:
        rest = self._text[self._position : self._position + 20]
        found = repr(rest) if rest else "its end"
        return ValueError(
            f"expected {expected} at character {self._position:,} of the header, but found {found}"
        )
