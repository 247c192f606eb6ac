"""Where the database is. Its password goes to the driver, and nowhere else."""

import os
import re

import psycopg
from psycopg.conninfo import conninfo_to_dict

from onceward.core.text import one_line
from onceward.ledger.database import LedgerError

_DEFAULTS = {"application_name": "onceward", "connect_timeout": "5", "keepalives_idle": "30"}
_INVALID = (
    "The ledger's URL is not valid. Write postgresql://user:password@host:port/database, with "
    "libpq's parameters only, and percent-encode any @ : / ? or % in the password"
)


class Address:
    def __init__(self, url: str) -> None:
        try:
            given = {name: str(value) for name, value in conninfo_to_dict(url).items()}
        except (psycopg.Error, UnicodeError):
            raise LedgerError(_INVALID) from None  # The driver's own message quotes the URL.
        host, port, database = (given.get(name, "") for name in ("host", "port", "dbname"))
        # A password that is not encoded spills into these three, which are shown.
        if "@" in host + database or not re.fullmatch(r"[\d,]*", port):
            raise LedgerError(_INVALID)
        self.parameters = _DEFAULTS | given | {"client_encoding": "UTF8"}
        self._name = f"postgresql://{host}{port and ':'}{port}/{database}"
        self._password = given.get("password") or os.environ.get("PGPASSWORD")

    def __str__(self) -> str:
        return self._name

    def explain(self, cause: object) -> str:
        text = str(cause).strip().partition("\n")[0].rpartition("failed: ")[2]
        text = text.replace(self._password, "***") if self._password else text
        return f"Cannot use the ledger {self}: {one_line(' '.join(text.split()))}"
