"""Reads a file as text: unzips it, finds its encoding, and enforces the limits on its size."""

import codecs
import gzip
import io
import os
import zlib
from typing import IO, Any

from vmmem.errors import InvalidValueError
from vmmem.lifetimes.writing import FilePath

MOST_LINES = 2**24
MOST_BYTES = 2**30
_CHUNK = 2**20
GZIP_MAGIC = b"\x1f\x8b"

# Byte-order marks. UTF-32's begins with UTF-16's, so it is tried first.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_OTHER_FORMATS = {
    b"PK\3\4": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\xfd7zXZ": "packed with xz",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
}


def _encodings(head: bytes) -> list[str]:
    """The encodings to try, in order. Spreadsheets on Windows save plain CSV as Windows-1252."""
    for encoding, marks in _MARKS.items():
        if head.startswith(marks):
            return [encoding]
    if head.count(0) > len(head) // 4:
        return ["utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"]
    return ["utf-8", "cp1252"]


class TextFile:
    """A file's bytes, which can be opened as text any number of times.

    The constructor scans them in chunks, so a file over the limits is refused before any row is
    parsed, and without being unzipped into memory.
    """

    def __init__(self, name: str, data: bytes) -> None:
        self.name, self._data, self._line = name, data, 1
        try:
            self._encoding = self._choose_encoding()
        except EOFError:
            raise self.error(self._line, "the gzip data is truncated") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise self.error(self._line, f"the gzip data is damaged ({error})") from None

    @classmethod
    def read(cls, path: FilePath) -> "TextFile":
        name, data = os.fspath(path), io.BytesIO()
        with open(name, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            while max(size, data.tell()) <= MOST_BYTES and (chunk := file.read(_CHUNK)):
                data.write(chunk)
        if max(size, data.tell()) > MOST_BYTES:
            raise InvalidValueError(f"{name}: the file is over the limit of {MOST_BYTES:,} bytes")
        return cls(name, data.getvalue())

    def error(self, line: int, cause: str) -> InvalidValueError:
        return InvalidValueError(f"{self.name}, line {line}: {cause}")

    def open(self) -> IO[str]:
        return io.TextIOWrapper(self._unpacked(), self._encoding, newline="")

    def _unpacked(self) -> Any:
        packed = io.BytesIO(self._data)
        return gzip.GzipFile(fileobj=packed) if self._data.startswith(GZIP_MAGIC) else packed

    def _choose_encoding(self) -> str:
        head = self._unpacked().read1(1024)
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise self.error(1, f"this is {kind}; save it as CSV, plain or gzipped")
        candidates = _encodings(head)
        for encoding in candidates:
            try:
                self._scan(encoding)
                return encoding
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    self._line += error.object[: error.start].count(b"\n")
        raise self.error(self._line, f"the bytes are not text in {' or '.join(candidates)}")

    def _scan(self, encoding: str) -> None:
        file, self._line, unpacked, line_bytes = self._unpacked(), 1, 0, 0
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
        while chunk := file.read1(_CHUNK):
            text = decoder.decode(chunk)
            breaks = text.count("\n")
            self._line += breaks
            unpacked += len(chunk)
            line_bytes = 0 if breaks else line_bytes + len(chunk)
            if self._line > MOST_LINES + 1:
                raise self.error(
                    MOST_LINES + 1, f"the file is over the limit of {MOST_LINES:,} lines"
                )
            if unpacked > MOST_BYTES:
                raise self.error(
                    self._line, f"the file unpacks to over the limit of {MOST_BYTES:,} bytes"
                )
            if line_bytes >= _CHUNK:
                raise self.error(self._line, f"the line is over the limit of {_CHUNK:,} bytes")
        decoder.decode(b"", final=True)
