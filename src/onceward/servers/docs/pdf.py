"""Reads a PDF in a process of its own, since a broken one can take any time and any memory.

Run as a script, it takes the file on stdin and prints JSON.
"""

import contextlib
import errno
import io
import json
import subprocess
import sys

SECONDS = 120
_MEMORY = 2 * 2**30
_MOST_CHARACTERS = 10_000_000


def read(data: bytes) -> tuple[list[str], str | None]:
    """The text of each page, and the title. Raises `ValueError` with the cause."""
    try:
        command = [sys.executable, "-P", __file__]
        child = subprocess.run(command, input=data, capture_output=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        raise ValueError(f"reading it took over {SECONDS} s") from None
    if child.returncode < 0:  # No fault of the file's, as far as is known.
        raise OSError(errno.EINTR, f"Its reader was ended by signal {-child.returncode}")
    if child.returncode:
        said = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(said or f"its reader ended with status {child.returncode}")
    pages, title = json.loads(child.stdout)
    return pages, title


def _main() -> None:
    import pypdf

    if sys.platform != "win32":
        import resource

        for kind, most in ((resource.RLIMIT_CPU, 2 * SECONDS), (resource.RLIMIT_DATA, _MEMORY)):
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(kind, (most, most))
    reader = pypdf.PdfReader(io.BytesIO(sys.stdin.buffer.read()))
    pages = [page.extract_text() for page in reader.pages]
    if sum(map(len, pages)) > _MOST_CHARACTERS:
        sys.exit(f"it holds over {_MOST_CHARACTERS:,} characters")
    title = reader.metadata.title if reader.metadata else None
    json.dump([pages, title if isinstance(title, str) else None], sys.stdout)


if __name__ == "__main__":
    _main()
