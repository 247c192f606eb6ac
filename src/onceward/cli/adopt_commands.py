"""`install`, `uninstall` and `init`."""

import typer

app = typer.Typer(rich_markup_mode=None)
