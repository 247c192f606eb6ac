"""Where the database is. Its password goes to the driver, and nowhere else."""

import os
import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_attempts_async, conninfo_to_dict

from onceward.core.text import one_line
from onceward.ledger.database import LedgerError

_DEFAULTS = {"application_name": "onceward", "connect_timeout": "5", "keepalives_idle": "30"}
_INVALID = (
    "The ledger's URL is not valid. Write postgresql://user:password@host:port/database, with "
    "libpq's parameters only, and percent-encode any @ : / ? or % in the password"
)


class Address:
    def __init__(self, url: str, *, needs_primary: bool = False) -> None:
        """A node needs the primary. A command that only looks may be pointed at a standby."""
        try:
            given = {name: str(value) for name, value in conninfo_to_dict(url).items()}
        except (psycopg.Error, UnicodeError):
            raise LedgerError(_INVALID) from None  # The driver's own message quotes the URL.
        host, port, database = (given.get(name, "") for name in ("host", "port", "dbname"))
        # A password that is not encoded spills into these three, which are shown.
        if "@" in host + database or not re.fullmatch(r"[\d,]*", port):
            raise LedgerError(_INVALID)
        choice = {"target_session_attrs": "read-write"} if "," in host else {}
        self.parameters = _DEFAULTS | choice | given | {"client_encoding": "UTF8"}
        self.needs_primary = needs_primary
        self.last_good: dict[str, Any] | None = None  # One of `servers`.
        self._name = f"postgresql://{host}{port and ':'}{port}/{database}"
        self._password = given.get("password") or os.environ.get("PGPASSWORD")

    def __str__(self) -> str:
        return self._name

    async def servers(self) -> list[dict[str, Any]]:
        """The parameters for each address of each host. The last that worked comes first."""
        found: list[Any] = await conninfo_attempts_async(self.parameters)
        return sorted(found, key=lambda server: server != self.last_good)

    def explain(self, cause: object) -> str:
        text = str(cause).strip().partition("\n")[0].rpartition("failed: ")[2]
        text = text.replace(self._password, "***") if self._password else text
        return f"Cannot use the ledger {self}: {one_line(' '.join(text.split()))}"
