"""Why a call has no answer."""

from typing import Any


class PacketError(Exception):
    """`code`, `status` and `details` are the answer's, if one came.

    To try again later without running the call twice, pass the same `context_id`.
    """

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        status: int | None = None,
        details: Any = None,
    ) -> None:
        super().__init__(message)
        self.code, self.status = code, status
        self.details: dict[str, Any] = details if isinstance(details, dict) else {}
        self.context_id: str | None = None
        # The error comes from the ledger, and so covers every earlier try too.
        self._is_on_record = False


class ValidationError(PacketError):
    """The packet or its payload is invalid. With the code INVALID_RESULT the answer is: it ran."""

    @property
    def faults(self) -> list[dict[str, str]]:
        """Each has a "path" and a "message"."""
        return list(self.details.get("faults", ()))

    @property
    def path(self) -> str | None:
        """Of the first fault, such as "$.payload.query"."""
        return next((fault["path"] for fault in self.faults), None)


class ConnectError(PacketError):
    """No connection could be made, so the packet was not sent."""


class ConnectTimeout(ConnectError):
    pass


class OutcomeUnknown(PacketError):
    """The call may or may not have had its effect."""


class ReadTimeout(OutcomeUnknown):
    pass
