"""The names under which `serve` offers tools and prompts."""

import hashlib
import re
from collections.abc import Container

MAX_LENGTH = 60  # Some clients drop a tool whose name is longer.
STEM = MAX_LENGTH - 9


def tidy(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def public_name(server: str, prefix: str, name: str, taken: Container[str]) -> str:
    """The prefix and the name. One that needs changing gets a digest, so it stays unique."""
    whole = prefix + name
    if whole and whole == tidy(whole) and len(whole) <= MAX_LENGTH and whole not in taken:
        return whole
    source = f"{server}\0{name}".encode(errors="surrogatepass")
    return f"{tidy(whole)[:STEM]}_{hashlib.sha256(source).hexdigest()[:8]}"
