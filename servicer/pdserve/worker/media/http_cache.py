"""When a fetched file may be used again, by the rules for a private cache in RFC 9111. No lifetime is guessed."""

import time
from email.utils import parsedate_to_datetime
from urllib.request import parse_http_list

from msgspec import Struct
from multidict import CIMultiDictProxy

_LONGEST_SECONDS = 2**31


class Freshness(Struct, frozen=True):
    lifetime: float
    fresh_until: float
    etag: str
    last_modified: str

    @property
    def fresh(self) -> bool:
        return time.monotonic() < self.fresh_until

    def conditional_headers(self) -> dict[str, str]:
        """The headers that ask whether the file has changed."""
        headers = {"If-None-Match": self.etag, "If-Modified-Since": self.last_modified}
        return {name: value for name, value in headers.items() if value}


def timestamp(text: str) -> float | None:
    try:
        return parsedate_to_datetime(text).timestamp()
    except (ValueError, OverflowError):
        return None


def _seconds(text: str) -> float:
    return min(float(text), _LONGEST_SECONDS) if text.isascii() and text.isdigit() else 0


def freshness_of(
    headers: CIMultiDictProxy[str], asked_at: float, confirmed: Freshness | None = None
) -> Freshness | None:
    """Reads a response's caching headers. Returns None if the file may never be used again.

    For a 304, `confirmed` is the freshness that the file had before.
    """
    directives = [
        each.lower().partition("=") for each in parse_http_list(",".join(headers.getall("Cache-Control", [])))
    ]
    names = {name.strip() for name, *_ in directives}
    if "no-store" in names or "*" in parse_http_list(",".join(headers.getall("Vary", []))):
        return None
    date = timestamp(headers.get("Date", "")) or time.time()
    lifetime = confirmed.lifetime if confirmed and not names else 0
    if "no-cache" in names:
        lifetime = 0
    elif "max-age" in names:
        lifetime = min(_seconds(value.strip('" ')) for name, _, value in directives if name.strip() == "max-age")
    elif "Expires" in headers:
        lifetime = (timestamp(headers["Expires"]) or 0) - date
    etag, modified = headers.get("ETag", ""), headers.get("Last-Modified", "")
    if date - (timestamp(modified) or date) < 1:  # A second change within that second would not show.
        modified = ""
    if confirmed:
        etag, modified = etag or confirmed.etag, modified or confirmed.last_modified
    etag, modified = (text if text.isascii() and text.isprintable() else "" for text in (etag, modified))
    age = max(_seconds(headers.get("Age", "")), time.time() - date)
    found = Freshness(lifetime, asked_at + lifetime - age, etag, modified)
    return found if found.fresh or found.conditional_headers() else None
