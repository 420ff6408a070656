"""Counts the fields and routes that callers use and pdserve does not know."""

import logging
import re

from prometheus_client import Counter

logger = logging.getLogger(__name__)

_MOST_NAMES, _NAME_LENGTH = 64, 64


class UnknownNames:
    """Logs each name once. Callers choose the names, so only a bounded number become metric labels."""

    def __init__(self, counter: Counter, message: str, field: str) -> None:
        self._counter = counter
        self._message = message
        self._field = field
        self._labels: set[str] = set()

    def count(self, name: str) -> None:
        label = re.sub(r"[^\w./ -]", "_", name[:_NAME_LENGTH], flags=re.ASCII)
        if label not in self._labels and len(self._labels) >= _MOST_NAMES:
            label = "other"
        if label not in self._labels:
            self._labels.add(label)
            logger.warning(self._message, extra={self._field: label})
        self._counter.labels(label).inc()
