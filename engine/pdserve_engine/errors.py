"""The typed failures that travel from an engine to the caller."""

import enum


class Kind(enum.Enum):
    """Mirrors `ErrorKind` in the contract, which describes each."""

    INVALID_REQUEST = 1
    MODEL_NOT_FOUND = 2
    UNAUTHENTICATED = 3
    TOO_LARGE = 4
    OVERLOADED = 5
    UNAVAILABLE = 6
    DEADLINE_EXCEEDED = 7
    SLOW_CALLER = 8
    DIVERGED = 9
    INTERNAL = 10
    PREEMPTED = 11
    HANDOFF_REFUSED = 12
    KV_LOAD_FAILED = 13
    MEDIA_NEEDED = 14
    DRAINING = 15
    WORKER_LOST = 16

    @property
    def label(self) -> str:
        return self.name.lower()


class ServeError(Exception):
    """A request failed. `param` names the field at fault, if one is known."""

    def __init__(self, kind: Kind, message: str, param: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.param = param


class SetupError(Exception):
    """A command cannot start. The message is one line that says what to do."""


def invalid(message: str, param: str = "") -> ServeError:
    return ServeError(Kind.INVALID_REQUEST, message, param)
