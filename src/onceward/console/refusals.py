"""Why the console does not answer a request."""


class Rejected(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Missing(Rejected):
    """It does not exist, or is someone else's. The two must look the same."""

    def __init__(self, kind: str) -> None:
        super().__init__(404, f"No {kind} has this id. It may have passed its retention")
