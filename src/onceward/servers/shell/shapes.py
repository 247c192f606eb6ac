"""What the tools take and give. Their schemas are made from these."""

import hashlib
import json
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, Stream] = ("stdout", "stderr")
Status = Literal["exited", "timed_out", "cut_off"]


class Refusal(Exception):
    """Nothing was done, and the message tells the caller why."""


def printable(name: str) -> str:
    """A name from the file system may hold bytes that JSON cannot carry."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Run(Arguments):
    command: str | None = Field(None, min_length=1, description="Shell text. Or give `argv`.")
    argv: list[str] | None = Field(
        None, min_length=1, description="A program and its arguments, which no shell reads."
    )
    cwd: str = Field(".", description="A folder under the root.")
    env: dict[str, str] = Field({}, description="Variables to add to the server's own.")
    stdin: str = Field("", description="All of the command's input.")
    timeout: float = Field(120, gt=0, allow_inf_nan=False, description="In seconds.")
    request_id: str | None = Field(
        None,
        min_length=1,
        max_length=1000,
        description="A unique name for this run. The same id never runs twice: "
        "a repeat gets the first result.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.command is None) == (self.argv is None):
            raise ValueError("give either `command` or `argv`")
        if any(not name or "=" in name for name in self.env):
            raise ValueError("a name in `env` is empty or holds `=`")
        texts = [self.command or "", *(self.argv or ()), *self.env, *self.env.values()]
        if any("\0" in text for text in texts):
            raise ValueError("only `stdin` can hold a NUL character")
        return self

    def fingerprint(self) -> str:
        """Leaves out `timeout`, which a retry may well change."""
        facts = [self.command, self.argv, self.cwd, sorted(self.env.items()), self.stdin]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


class Outcome(BaseModel):
    """How a run ended. Receipts store this."""

    status: Status = Field(description="`cut_off` is by a cancel, or by the end of the server.")
    exit_code: int | None = Field(description="128 + N after signal N. Null unless it exited.")
    duration: float | None = Field(description="In seconds. Null if nobody saw the end.")
    stdout_bytes: int
    stderr_bytes: int


class Ran(Outcome):
    stdout: str
    stderr: str
    output_id: str | None = Field(description="For `read_output`, if some output is left out.")
    replayed: bool = Field(description="This is the result of an earlier call with the same id.")
    note: str | None


class ReadOutput(Arguments):
    output_id: str = Field(pattern="^[0-9a-f]{32}$", description="From the result of `run`.")
    stream: Stream = "stdout"
    offset: int = Field(0, ge=0, description="In bytes.")
    limit: int = Field(32_768, ge=4, le=262_144, description="In bytes.")


class OutputPage(BaseModel):
    text: str
    offset: int = Field(description="Later than was asked for, if those bytes were not kept.")
    next_offset: int | None
    total_bytes: int


class ListCommands(Arguments):
    query: str = Field("", description="Plain text that the name must hold, in any case.")
    offset: int = Field(0, ge=0)
    limit: int = Field(100, ge=1, le=1000)


class Command(BaseModel):
    name: str
    path: str


class CommandPage(BaseModel):
    commands: list[Command]
    total: int
    next_offset: int | None


class DescribeCommand(Arguments):
    name: str = Field(description="As `list_commands` gives it.")
    offset: int = Field(0, ge=0, description="Where to go on in the manual, in characters.")


class Description(Command):
    real_path: str = Field(description="With links followed.")
    interpreter: str | None = Field(description="The `#!` line of a script.")
    manual: str | None = Field(description="A part of its manual page, if it has one.")
    next_offset: int | None
