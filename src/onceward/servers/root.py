"""The folder that a server works in. Every path that a client names goes through it."""

import errno
import os
import stat
from pathlib import Path


class OutsideRoot(ValueError):
    """The path names nothing under the root."""


class TooLarge(OSError):
    """The file is longer than the reader's limit."""


class Root:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.realpath(path))
        if not self.path.is_dir():
            raise ValueError(f"the root {str(path)!r} is not a folder")

    def resolve(self, path: str | Path) -> Path:
        """The real place of `path`, which need not exist. A relative one starts at the root."""
        try:
            real = Path(os.path.realpath(self.path / path))
            # After a loop of links, `realpath` leaves the links that follow unresolved.
            settled = real == Path(os.path.realpath(real))
        except ValueError:
            raise OutsideRoot(f"{str(path)!r} holds a character that no path can") from None
        if not (settled and real.is_relative_to(self.path)):
            raise OutsideRoot(f"{str(path)!r} leads outside the root, {self.path}")
        return real

    def relative(self, path: str | Path) -> str:
        """How a path under the root is shown: with `/`, and `.` for the root itself."""
        return (self.path / path).relative_to(self.path).as_posix()

    def read_bytes(self, path: str | Path, limit: int) -> bytes:
        """A whole regular file. Raises `OutsideRoot`, `TooLarge` or another `OSError`."""
        with open(self.resolve(path), "rb", opener=_open_at_once) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "Not a regular file", str(path))
            if status.st_size <= limit:
                data = file.read(status.st_size + 1)
                if len(data) > status.st_size:  # It is growing.
                    data += file.read(limit + 1 - len(data))
                if len(data) <= limit:
                    return data
        raise TooLarge(errno.EFBIG, f"Larger than {limit:,} bytes", str(path))


def _open_at_once(path: str, flags: int) -> int:
    """Does not wait for a FIFO's writer, or follow a link that has just replaced the file."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0))
