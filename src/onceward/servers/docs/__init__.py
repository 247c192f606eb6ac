"""The docs server: searches the text, Markdown, HTML and PDF files under a root."""

import os
import sys
from pathlib import Path

import anyio

from onceward.servers.docs.models import candidates
from onceward.servers.docs.shelf import Shelf
from onceward.servers.folders import state_folder
from onceward.servers.root import Root


def serve(root: Path, model: str | None = None) -> None:
    """Serves on stdio until the input ends. `model` is a name, a folder or "none"."""
    folder, models = Root(root), candidates(model)
    try:
        shelf = Shelf(folder, state_folder("docs", folder) / "index.db", models)
    except OSError as fault:
        raise ValueError(f"the index cannot be stored: {fault}") from None
    shelf.start()
    try:
        # The SDK is most of a start, so it loads while the files are read.
        from onceward.servers.docs.server import run

        anyio.run(run, shelf)
    finally:
        stopped = shelf.stop()
    if not stopped:
        # A download cannot be interrupted, and native code may crash if Python ends around it.
        sys.stderr.flush()
        os._exit(0)
