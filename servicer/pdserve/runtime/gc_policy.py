"""When a server looks for cycles of garbage.

Little but a request that ends badly forms any, in its tracebacks and in gRPC. They hold its body, and Python would
collect them by their number and not by their size.
"""

import gc

from pdserve_engine import limits

_ALLOCATIONS_PER_COLLECTION = 5000
_BYTES_PER_COLLECTION, _LARGE_BYTES = 32 * limits.MIB, 256 * 1024
# Scanning more, as a server with hundreds of streams has, would pause them. Such a server makes Python collect anyway.
_MOST_OBJECTS = 60_000

_received_bytes = 0


def set_aside_the_living() -> None:
    """What is alive once a server has started lives for good, and scanning it would pause every stream."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)


def make_room(size: int) -> None:
    """Call it for each body, message or file that arrives."""
    global _received_bytes
    if size >= _LARGE_BYTES:
        _received_bytes += size
        if _received_bytes >= _BYTES_PER_COLLECTION:
            _received_bytes = 0
            if len(gc.get_objects()) <= _MOST_OBJECTS:
                gc.collect()
