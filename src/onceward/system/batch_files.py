"""The command line for a .cmd or .bat file, such as `npx.cmd`.

Windows runs one through cmd.exe, which reads the line by rules of its own: `&` starts another
command, and `%NAME%` is replaced. The file then passes its arguments on with `%*`, and they are
read once more. Between double quotes, only `%`, `"` and line breaks are special in either reading.
"""

import re
from collections.abc import Sequence

_PLAIN = re.compile(r"[\w@+./:\\-]+", re.ASCII)


def is_batch_file(program: str) -> bool:
    return program.rstrip(". ").lower().endswith((".cmd", ".bat"))  # Windows drops that ending.


def command_line(shell: str, argv: Sequence[str]) -> str:
    """Raises ValueError for an argument that cannot be passed as text."""
    for number, argument in enumerate(argv):
        if re.search(r"[\r\n]", argument):  # The argument itself may be a secret.
            raise ValueError(
                f"its argument {number} holds a line break, which a .cmd or .bat file cannot be "
                "given. Put that value in `env`, or name the program that the file starts"
            )
    words = " ".join(map(_quoted, argv))
    # /d skips the user's start-up commands, /v:off keeps `!` as text, and /s takes off only the
    # outer quotes.
    return f'"{shell}" /d /v:off /s /c "{words}"'


def _quoted(argument: str) -> str:
    if _PLAIN.fullmatch(argument):
        return argument  # A file that compares `%1` with a word would see any quotes.
    # A doubled quote leaves cmd.exe inside the quotes, and the program reads it as one. The program
    # also halves the backslashes before a quote.
    escaped = re.sub(r'(\\+)(?="|$)', r"\1\1", argument).replace('"', '""')
    # There is no escape for `%`, but a name with quotes in it is no variable's, and so stays as it
    # is. The program drops those quotes.
    escaped = re.sub(r"(?<=%)[\w=]", r'"\g<0>"', escaped)
    return f'"{escaped}"'
