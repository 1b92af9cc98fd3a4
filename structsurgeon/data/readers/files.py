"""Open text files and archives, within limits."""

import atexit
import io
import logging
import shutil
import stat
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fsspec.compression import compr
from fsspec.utils import infer_compression

from ...errors import UserError, explained

logger = logging.getLogger(__name__)

ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
LONGEST_ROW = 64_000_000  # characters; SQuAD 2.0 is one line of 42 million
_ALWAYS_UNPACKED, _MOST_EXPANSION = 256_000_000, 100  # Text expands about 4 times, and images and sounds less.
_BLOCK = 4096  # the bytes of disk that even an empty file takes
_NAMED_IN_UTF8 = 0x800


def suffix(file: Path) -> str:
    """That of the contents, under any compression."""
    return (Path(file.stem) if _compression(file) else file).suffix.lower()


def _compression(file: Path) -> str | None:
    return None if file.suffix.lower() == ".zip" else infer_compression(file.name)


class Text(io.TextIOWrapper):
    """Refuses UTF-16, whose NUL bytes are valid UTF-8, and a line that would fill the memory."""

    def read(self, size: int | None = -1) -> str:
        return _without_nul(super().read(size))

    def lines(self, name: str) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: self.readline(LONGEST_ROW + 1), ""), 1):
            if len(line) > LONGEST_ROW:
                raise too_long(f"Line {number} of {name}")
            yield _without_nul(line)


def too_long(place: str) -> UserError:
    return UserError(f"{place} is too long: the limit is {LONGEST_ROW:,} characters. Save it as several rows.")


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise UnicodeError
    return text


@contextmanager
def open_text(file: Path) -> Iterator[Text]:
    """Decompressed, with no byte-order mark, and with every line end as a newline."""
    try:
        with file.open("rb") as packed, Text(compr[_compression(file)](packed, mode="rb"), "utf-8-sig") as text:
            yield text
    except UserError:
        raise
    except UnicodeError:
        raise UserError(f"{file} is not UTF-8 text, or holds NUL bytes. Save it as UTF-8.") from None
    except Exception as error:  # Each decompressor has errors of its own.
        raise UserError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}.") from None


def unpacked(archive: Path) -> Path:
    """A temporary folder that lasts as long as the process, since images and sounds are read when they are used."""
    folder = Path(tempfile.mkdtemp(prefix="structsurgeon-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    allowed, free = max(_ALWAYS_UNPACKED, _MOST_EXPANSION * archive.stat().st_size), shutil.disk_usage(folder).free

    def require_room(size: int) -> None:
        if size > min(allowed, free):
            limit = f"the {free:,} that are free in {folder.parent}" if free < allowed else f"the limit of {allowed:,}"
            raise UserError(f"{archive} unpacks to more bytes than {limit}. Unpack it yourself, and give the folder.")

    with explained(f"Cannot unpack {archive}", Exception):  # Each decompressor has errors of its own.
        (_unzip if archive.suffix.lower() == ".zip" else _untar)(archive, folder, require_room)
    return folder


def _unzip(archive: Path, folder: Path, require_room: Callable[[int], None]) -> None:
    with zipfile.ZipFile(archive) as packed:
        require_room(sum(_BLOCK + member.file_size for member in packed.infolist()))
        for member in packed.infolist():
            if not member.flag_bits & _NAMED_IN_UTF8:  # macOS writes UTF-8 and does not say so.
                with suppress(UnicodeError):
                    member.filename = member.filename.encode("cp437").decode()
            member.filename = member.filename.replace("\\", "/")  # as Windows PowerShell writes them
            if stat.S_ISLNK(member.external_attr >> 16):
                logger.warning("%s in %s is a link, and is not followed.", member.filename, archive.name)
            else:
                packed.extract(member, folder)


def _untar(archive: Path, folder: Path, require_room: Callable[[int], None]) -> None:
    with tarfile.open(archive) as packed:
        size = 0
        for member in packed:
            require_room(size := size + _BLOCK + member.size)
            packed.extract(member, folder, filter="data")
        # tarfile takes a damaged or missing header for the end, and stops short of the compressor's checksum.
        rest = packed.fileobj.read(2**20) if packed.fileobj else b""
        if not rest or any(rest):
            raise tarfile.ReadError("it is damaged or cut short")
