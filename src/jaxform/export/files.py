"""The container of a saved program. `docs/export.md` gives its layout."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

Path = str | os.PathLike[str]

VERSION = 1
_MAGIC = b"\x89JAXFORM"
# The magic, the format version, and the size and CRC-32 of the header.
_PREFIX = struct.Struct("<8sIQI")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only if the block succeeds."""
    target = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(target), f".{secrets.token_hex(8)}.partial")
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            os.chmod(temporary, os.stat(target).st_mode & 0o777)
        os.replace(temporary, target)
    except OSError as error:
        if error.filename == temporary:
            raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            os.remove(temporary)


def write(path: Path, header: dict[str, Any], sections: Sequence[Any]) -> None:
    listed = [{"size": len(section), "crc32": zlib.crc32(section)} for section in sections]
    text = json.dumps({**header, "sections": listed}).encode()
    with replacing(path) as file:
        file.writelines(
            [_PREFIX.pack(_MAGIC, VERSION, len(text), zlib.crc32(text)), text, *sections]
        )


def unreadable(path: Path, cause: str) -> ValueError:
    return ValueError(f"Cannot load {os.fspath(path)}: {cause}")


def read(path: Path) -> tuple[dict[str, Any], list[bytes]]:
    """The header and the sections. No size is trusted until the file is seen to hold it."""
    with open(path, "rb") as file:
        length, prefix = os.fstat(file.fileno()).st_size, file.read(_PREFIX.size)

        def take(what: str, size: int, crc: int) -> bytes:
            if not 0 <= size <= length - file.tell():
                raise unreadable(
                    path, f"it is truncated or corrupt: its {length} bytes end within {what}."
                )
            data = file.read(size)
            if zlib.crc32(data) != crc:
                raise unreadable(path, f"it is corrupt: {what} fails its checksum.")
            return data

        if not prefix or not _MAGIC.startswith(prefix[: len(_MAGIC)]):
            raise unreadable(
                path, "it is not a file from jaxform.export.save." if prefix else "it is empty."
            )
        if len(prefix) < _PREFIX.size:
            raise unreadable(path, "it is truncated.")
        _, version, *extent = _PREFIX.unpack(prefix)
        if not 1 <= version <= VERSION:
            raise unreadable(
                path,
                f"it has format version {version}, and this jaxform reads up to {VERSION}. It is "
                "either corrupt, or from a newer jaxform: then upgrade.",
            )
        text = take("the header", *extent)
        try:
            header = json.loads(text)
            extents = [(int(entry["size"]), int(entry["crc32"])) for entry in header["sections"]]
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise unreadable(path, f"it is corrupt: its header is malformed ({error!r}).") from None
        sections = [take(f"section {i}", *extent) for i, extent in enumerate(extents)]
        if file.tell() != length:
            raise unreadable(path, "it is corrupt: there are bytes after its end.")
    return header, sections
