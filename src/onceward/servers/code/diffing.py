"""The diff of a rename. No line moves, so the quadratic search of `difflib` is not needed."""

from collections.abc import Iterator, Sequence
from itertools import groupby


def unified(path: str, before: Sequence[str], after: Sequence[str]) -> Iterator[str]:
    """With a line of context, and without line ends. Both sides have as many lines."""
    changed = [old != new for old, new in zip(before, after, strict=True)]
    yield from (f"--- a/{path}", f"+++ b/{path}")
    for is_shown, group in groupby(
        range(len(before)), lambda n: any(changed[max(n - 1, 0) : n + 2])
    ):
        if is_shown:
            hunk = list(group)
            span = f"{hunk[0] + 1},{len(hunk)}"
            yield f"@@ -{span} +{span} @@"
            for n in hunk:
                lines = [f"-{before[n]}", f"+{after[n]}"] if changed[n] else [f" {before[n]}"]
                yield from (line.rstrip("\r\n") for line in lines)
