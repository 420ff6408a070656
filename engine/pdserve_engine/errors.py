"""The typed failures that travel from an engine to the caller."""

import contextlib
import enum
from collections.abc import Iterator, Sequence


class Kind(enum.Enum):
    """The kind of a failure. Mirrors `ErrorKind` in the contract, which describes each kind."""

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
    MEDIA_UNKNOWN = 17
    STALLED = 18

    @property
    def label(self) -> str:
        return self.name.lower()


# These kinds come from the state of the servers, and say nothing against the request.
_PASSING = {Kind.OVERLOADED, Kind.UNAVAILABLE, Kind.DIVERGED, Kind.PREEMPTED, Kind.DRAINING, Kind.WORKER_LOST}
_PASSING |= {Kind.HANDOFF_REFUSED, Kind.KV_LOAD_FAILED, Kind.MEDIA_NEEDED}


class ServeError(Exception):
    """A request failed. Mirrors `Error` in the contract, which describes each field."""

    def __init__(
        self,
        kind: Kind,
        message: str,
        param: str = "",
        *,
        retry_after_seconds: float = 0,
        failed_earlier: bool = False,
        media_ids: Sequence[str] = (),
        do_not_retry: bool = False,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.param = param
        self.retry_after_seconds = retry_after_seconds
        self.failed_earlier = failed_earlier
        self.media_ids = media_ids
        self.do_not_retry = do_not_retry

    @property
    def retryable(self) -> bool:
        """Whether the same request may succeed later, and is safe to send again."""
        return self.kind in _PASSING and not self.do_not_retry


class SetupError(Exception):
    """A command cannot start. Each argument is one line about one problem, and says what to do."""

    def __str__(self) -> str:
        heading = [f"{len(self.args)} settings have to change:"] * (len(self.args) > 1)
        return "\n  ".join([*heading, *self.args])


@contextlib.contextmanager
def gathering(problems: list[str]) -> Iterator[None]:
    """Adds what the block refuses to `problems`, so that the checks after it still run."""
    try:
        yield
    except SetupError as error:
        problems += error.args


def refuse_all(problems: Sequence[str]) -> None:
    if problems:
        raise SetupError(*dict.fromkeys(problems))


def invalid(message: str, param: str = "") -> ServeError:
    return ServeError(Kind.INVALID_REQUEST, message, param)


def unknown_media(ids: Sequence[str], why: str = "no worker has") -> ServeError:
    problem = f"{why} the media with the uuid {', '.join(map(repr, ids))}: send it again"
    return ServeError(Kind.MEDIA_UNKNOWN, problem, "messages", media_ids=ids)


def flag_of(setting: str) -> str:
    return "--" + setting.removeprefix("--").replace("_", "-")


def refusal(setting: str, reason: str) -> str:
    return f"{flag_of(setting)} is not supported: {reason}"


def unsupported(setting: str, reason: str) -> SetupError:
    return SetupError(refusal(setting, reason))
