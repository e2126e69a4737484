"""The files of a model: one safetensors file, or those that an index lists."""

import contextlib
import io
import json
import os
from collections.abc import Iterator

from vmmem.errors import InvalidValueError
from vmmem.storage.mapped_files import as_path, open_regular_file
from vmmem.weights.header import MOST_HEADER_BYTES, Tensor, read_header
from vmmem.weights.json_cursor import shown, without_duplicates

_MOST_NAME_CHARACTERS = 1024


def _bad_file(path: str, cause: object) -> InvalidValueError:
    return InvalidValueError(f"cannot load {path!r}: {cause}")


def _version_of(file: io.FileIO) -> tuple[int, int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class Shard:
    """A safetensors file whose header has been checked.

    It is open only while it is in use, so a model may have more shards than a process has
    descriptors.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        with open_regular_file(path) as file:
            self._version = _, _, self.size, _ = _version_of(file)
            try:
                self.tensors = read_header(file.read, self.size)
            except ValueError as error:
                raise _bad_file(path, error) from None

    @contextlib.contextmanager
    def opened(self) -> Iterator[io.FileIO]:
        """The check comes last, so that it covers all the time since the header was read."""
        with open_regular_file(self.path) as file:
            yield file
            if _version_of(file) != self._version:
                raise _bad_file(self.path, "it changed while it was being loaded")


def read_into(target: memoryview, file: io.FileIO, tensor: Tensor, skipped: int = 0) -> None:
    """Fill ``target`` with a tensor's bytes, less the first ``skipped``.

    Copying from a mapping would add the file's pages to RSS, and crash if the file shrank.
    """
    done = 0
    while done < len(target):
        try:
            count = os.preadv(file.fileno(), [target[done:]], tensor.start + skipped + done)
        except OSError as error:
            cause = f"cannot read tensor {shown(tensor.name)}: {error.strerror}"
            raise OSError(error.errno, cause, file.name) from None
        if not count:
            cause = f"tensor {shown(tensor.name)}: the file shrank while it was being read"
            raise _bad_file(str(file.name), cause)
        done += count


def _is_inside_folder(name: str) -> bool:
    """Only the name is judged. Hugging Face's cache makes each shard a link to another folder."""
    is_plain = 0 < len(name) <= _MOST_NAME_CHARACTERS and name.isprintable()
    return is_plain and not os.path.isabs(name) and ".." not in name.split("/")


def parse_index(content: bytes) -> dict[str, str]:
    """For each tensor, its shard's path from the index's folder. Bad content is a ValueError."""
    try:
        index = json.loads(content, object_pairs_hook=without_duplicates)
    except RecursionError:
        raise ValueError("the index is nested too deeply") from None
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"the index is not JSON ({error})") from None
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        raise ValueError("this is not a model's index: it has no object named 'weight_map'")
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or not _is_inside_folder(shard):
            raise ValueError(
                f"tensor {shown(name)}: its shard {shown(shard)} is not the name of a file "
                "inside the index's folder"
            )
    return {name: os.path.normpath(shard) for name, shard in weight_map.items()}


def _read_index(path: str) -> dict[str, str]:
    with open_regular_file(path) as file:
        if os.fstat(file.fileno()).st_size > MOST_HEADER_BYTES:
            raise _bad_file(path, f"the index is over the limit of {MOST_HEADER_BYTES:,} bytes")
        content = file.readall()
    try:
        return parse_index(content)
    except ValueError as error:
        raise _bad_file(path, error) from None


def _shards_of_index(path: str) -> list[Shard]:
    """A tensor that the index leaves out is loaded too. If two shards have one, it decides."""
    listed = _read_index(path)
    shards, found = [], dict[str, str]()
    for shard_name in sorted(set(listed.values())):
        shard = Shard(os.path.join(os.path.dirname(path), as_path(shard_name)))
        shard.tensors = [t for t in shard.tensors if listed.get(t.name, shard_name) == shard_name]
        for tensor in shard.tensors:
            if (other := found.setdefault(tensor.name, shard_name)) != shard_name:
                raise _bad_file(
                    path,
                    f"tensor {shown(tensor.name)}: it is in both {shown(other)} and "
                    f"{shown(shard_name)}, and the index does not say which to use",
                )
        shards.append(shard)
    for name, shard_name in listed.items():
        if name not in found:
            raise _bad_file(path, f"tensor {shown(name)}: it is not in {shown(shard_name)}")
    return shards


def find_shards(path: str) -> list[Shard]:
    return _shards_of_index(path) if path.lower().endswith(".json") else [Shard(path)]
