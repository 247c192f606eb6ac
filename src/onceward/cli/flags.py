"""The flags that many commands share."""

from pathlib import Path
from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]
Location = Annotated[
    str | None,
    typer.Option("--ledger", metavar="PATH", help="By default in the user's state folder."),
]
Config = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="onceward.toml, or a client's JSON file."),
]
Trace = Annotated[
    bool, typer.Option("--trace", help="Log every message to stderr, with secrets masked.")
]
