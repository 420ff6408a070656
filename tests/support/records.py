"""Keeps one logger's records from INFO up. A fixture cannot do that with `caplog`, whose level pytest sets anew."""

import contextlib
import logging

from pdserve.telemetry import logs


@contextlib.contextmanager
def recorded(name):
    logger, handler, records = logging.getLogger(name), logging.Handler(), []

    def keep(record):
        vars(record).setdefault("request_id", logs.REQUEST_ID.get())
        records.append(record)

    handler.emit, level = keep, logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield records
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
