"""Decides when a server runs the garbage collector.

A request that ends badly leaves reference cycles, in its tracebacks and in gRPC, and those hold its body. Python
collects by the number of objects and not by their size, so a server also collects by the bytes that it has received.
"""

import gc

from pdserve_engine import limits

_ALLOCATIONS_PER_COLLECTION = 5000
_BYTES_PER_COLLECTION, _LARGE_BYTES = 32 * limits.MIB, 256 * 1024
# Scanning more objects than this would pause the streams. A server that is so busy makes Python collect anyway.
_MOST_OBJECTS = 60_000

_received_bytes = 0


def freeze_startup_objects() -> None:
    """Exempts what exists after start-up from collection. It lives for good, and a scan would pause every stream."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)


def count_received(size: int) -> None:
    """Counts a body, message or file that has arrived, and collects once enough large ones have."""
    global _received_bytes
    if size >= _LARGE_BYTES:
        _received_bytes += size
        if _received_bytes >= _BYTES_PER_COLLECTION:
            _received_bytes = 0
            if len(gc.get_objects()) <= _MOST_OBJECTS:
                gc.collect()
