"""vLLM's parsers log the text that they fail on. A worker's log has none of it."""

import logging

import pytest

from pdserve_engine.vllm.compat import quoting


@pytest.fixture(autouse=True)
def withheld():
    factory = logging.getLogRecordFactory()
    logging.setLogRecordFactory(logging.LogRecord)
    quoting.withhold.__wrapped__()
    yield
    logging.setLogRecordFactory(factory)


def records_of(name, caplog):
    logger = logging.getLogger(name)
    logger.addHandler(caplog.handler)
    caplog.handler.setLevel(logging.DEBUG)
    for _ in range(3):
        try:
            raise ValueError("the secret")
        except ValueError:
            logger.exception("cannot parse %s", "the secret")
    logger.removeHandler(caplog.handler)
    return list(dict.fromkeys(caplog.records))


@pytest.mark.parametrize("name", ["vllm.tool_parsers.hermes_tool_parser", "vllm.v1.structured_output.backend_guidance"])
def test_a_record_keeps_its_place_and_its_errors_type_and_comes_once(name, caplog):
    records = records_of(name, caplog)
    assert "secret" not in caplog.text and f"{name}.records_of met ValueError" in caplog.text
    assert [record.levelname for record in records] == ["ERROR", "DEBUG", "DEBUG"]


def test_other_records_stay_whole(caplog):
    assert all(record.exc_info for record in records_of("vllm.v1.engine.core", caplog))


def test_a_record_can_still_be_made_from_its_fields():
    assert logging.makeLogRecord({"msg": "sent from another process"}).getMessage() == "sent from another process"
