"""What the tools take."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from onceward.servers.code.symbols import Kind

Text = Annotated[str, Field(min_length=1, max_length=1000)]
Number = Annotated[int, Field(ge=1, le=10**9)]


class Paged(BaseModel):
    model_config = ConfigDict(extra="forbid")

    offset: int = Field(0, ge=0, le=10**9, description="The `next_offset` of the page before.")
    limit: int = Field(50, ge=1, le=500)


class Selection(Paged):
    name: Text | None = Field(
        None, description="Plain or qualified: `send`, `Client.send`, `http.client.Client.send`."
    )
    path: Text | None = Field(
        None,
        description="With `line`, the file of a position. Without, a file or folder in which "
        "`name` is defined. Relative to the root.",
    )
    line: Number | None = Field(None, description="From 1.")
    column: Number | None = Field(
        None, description="From 1. Not needed if `name` is given, or the line defines the symbol."
    )


class Lookup(Selection):
    by_name: bool = Field(False, description="Do not ask a language server.")


class Read(Lookup):
    limit: int = Field(200, ge=1, le=1000, description="Lines of source.")


class Rename(Selection):
    new_name: Text
    confirm: Text | None = Field(
        None, description="The `confirm` value that came with the diff. Applies that diff."
    )
    limit: int = Field(200, ge=1, le=1000, description="Lines of the diff.")


class Search(Paged):
    query: Text = Field(description="Words that the qualified name must hold, in any case.")
    kind: Kind | None = None
    path: Text = Field(".", description="Only in this file or folder.")


class Outline(Paged):
    path: Text = Field(description="A file, relative to the root.")
    limit: int = Field(200, ge=1, le=500)
