"""Asks a person before something that cannot be taken back."""

import sys

from onceward.cli.exits import Exit, Failure
from onceward.cli.ui import output


def agrees(question: str) -> bool:
    output.write(f"{question} [y/N] ")
    answer = sys.stdin.readline() if sys.stdin else ""
    if not (answer and sys.stdin.isatty()):
        output.write("\n")
    if not answer:
        raise Failure("Nobody answered, so nothing was changed. Give --yes", Exit.USAGE)
    return answer.strip().lower() in ("y", "yes")
