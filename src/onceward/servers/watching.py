"""Hears from the system what changes in some folders."""

import sys
import threading
from collections.abc import Collection, Iterator

import watchfiles

from onceward.servers.root import Root

# A folder has gone, its name is not UTF-8, or the system has no watches left.
UNWATCHABLE = (OSError, RuntimeError, UnicodeError)


def watch(
    root: Root, folders: Collection[str], stop: threading.Event
) -> Iterator[set[tuple[watchfiles.Change, str]]]:
    """Yields several times a second, even if nothing has changed. Paths start at the root."""
    # On Linux a recursive watch costs one for each folder, ignored or not, and follows links.
    singly = sys.platform == "linux"
    for events in watchfiles.watch(
        *([root.path / folder for folder in folders] if singly and folders else [root.path]),
        recursive=not singly,
        watch_filter=None,
        debounce=200,
        step=25,
        rust_timeout=200,
        yield_on_timeout=True,
        stop_event=stop,
    ):
        yield {(change, root.relative(path)) for change, path in events}
