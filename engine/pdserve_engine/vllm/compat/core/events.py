"""Publishes KV events under the names that plain vLLM would give them. Runs in the engine's process."""

from typing import Any

from vllm.distributed.kv_events import BlockStored

from pdserve_engine.cache_names import public


def _public_keys(keys: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
    """A block's keys are an adapter's name, a hash and an offset for each media item, and the cache salt."""
    named = (
        public(key) if isinstance(key, str) else (public(key[0]), *key[1:]) if isinstance(key, tuple) else key
        for key in keys or ()
    )
    return tuple(filter(None, named)) or None


def publish_public_names(publisher: Any) -> None:
    publish = publisher.publish

    def instead(batch: Any) -> None:
        for event in batch.events:
            if isinstance(event, BlockStored) and event.extra_keys:
                event.extra_keys = list(map(_public_keys, event.extra_keys))
        publish(batch)

    publisher.publish = instead
