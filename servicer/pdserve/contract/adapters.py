"""How routers and workers agree on the adapters that are loaded at run time, with no store and no clock."""

from pdserve_proto.v1 import worker_pb2 as wb

KEPT_SECONDS = 60.0
"""A worker drops weights that have no name once they have been unused for this long."""


def is_later(record: wb.AdapterRecord, other: wb.AdapterRecord | None) -> bool:
    return other is None or (record.version, record.weights) > (other.version, other.weights)
