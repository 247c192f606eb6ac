"""The code server: definitions, references and renames, from an index and language servers."""

import asyncio
import gc
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import apsw

from onceward.servers.code import languages
from onceward.servers.code.exact import LanguageServers, commands
from onceward.servers.code.index import Index
from onceward.servers.code.store import Store
from onceward.servers.folders import state_folder
from onceward.servers.root import Root


def serve(root: str | Path, language_servers: Sequence[str] = (), exact: bool = True) -> None:
    if language_servers and not exact:
        raise ValueError("--language-server and --no-language-server contradict each other")
    for language in languages.FAMILIES:
        import_module(f"tree_sitter_{language}")  # A missing extra shows now, not in a call.
    place = Root(root)
    servers = LanguageServers(place, commands(language_servers) if exact else {})
    try:
        store = Store(state_folder("code", place), languages.fingerprint())
    except (OSError, apsw.Error) as fault:
        raise ValueError(f"the index cannot be stored: {fault}") from None
    index = Index(place, store, servers.note_change)
    with index.following():
        # The SDK is most of a start. It loads while the files are checked, and makes no garbage.
        gc.disable()
        from onceward.servers.code.server import run

        gc.freeze()
        gc.set_threshold(50_000)  # Parsing makes millions of objects, and no cycles.
        gc.enable()
        asyncio.run(run(index, servers))
