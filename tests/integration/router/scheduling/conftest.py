import pytest

from pdserve_proto.v1 import worker_pb2 as wb


@pytest.fixture
def steady_speeds(monkeypatch):
    """A busy machine must not change a decision, so workers report no speeds, and are never overdue or late."""
    monkeypatch.setattr("pdserve.worker.capacity.meter.Meter.speeds", lambda *_: wb.Speeds())
    monkeypatch.setattr("pdserve.router.scheduling.view.OVERDUE_SECONDS", 60)
    monkeypatch.setattr("pdserve.router.request.attempt._LATE_SECONDS", 60)
