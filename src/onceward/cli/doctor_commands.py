"""`doctor`, `login` and `logout`."""

import typer

app = typer.Typer(rich_markup_mode=None)
