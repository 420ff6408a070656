"""Adds the user's `--kv-transfer-config` to what the worker's role requires of the connector."""

import dataclasses
from typing import Any

from vllm.config import KVTransferConfig

from pdserve_engine.config import EngineConfig
from pdserve_engine.errors import unsupported
from pdserve_engine.process.device import Device

_MODULE = "pdserve_engine.vllm.compat.core.connector"
_FLAG = "kv_transfer_config"
# vLLM's own examples give these settings. They allow what the role needs, so they are dropped and not refused.
_SYNONYMS = (("kv_role", "kv_both"), ("kv_connector", "NixlPullConnector"))


def _merge(given: dict[str, Any], required: dict[str, tuple[Any, str]]) -> dict[str, Any]:
    for name, (value, reason) in required.items():
        if given.get(name, value) != value:
            raise unsupported(_FLAG, f"{name} cannot be {given[name]!r}, since {reason}")
    return given | {name: value for name, (value, _) in required.items()}


def connector_config(given: Any, config: EngineConfig, on: Device) -> KVTransferConfig:
    """Builds the connector's settings. `given` is the flag's JSON, which may leave out all that the role settles."""
    if not isinstance(given, dict):
        raise unsupported(_FLAG, "it has to be a JSON object")
    if unknown := given.keys() - {field.name for field in dataclasses.fields(KVTransferConfig)}:
        raise unsupported(_FLAG, f"vLLM has no setting {min(unknown)!r}")
    role = "kv_producer" if config.role == "prefill" else "kv_consumer"
    given = {name: value for name, value in given.items() if (name, value) not in _SYNONYMS}
    fields = _merge(
        given,
        {
            "kv_connector": ("NixlConnector", "decode pulls the KV over NIXL"),
            "kv_connector_module_path": (_MODULE, "the worker needs its own connector"),
            "kv_role": (role, f"this is a {config.role} worker"),
            "kv_load_failure_policy": ("fail", "recomputing would need the media, which decode does not have"),
            "engine_id": (None, "a restarted worker has to be a new peer"),
        },
    )
    if "kv_port" in given:
        raise unsupported(_FLAG, "kv_port cannot be given here; use --kv-port")
    fields["kv_connector_extra_config"] = _merge(
        dict(given.get("kv_connector_extra_config") or {}),
        {
            "kv_lease_duration": (config.lease_seconds, "--kv-lease sets it"),
            "bidirectional_kv_xfer": (False, "it reuses decode's KV without comparing the tokens"),
            "mamba_checkpoint_backoff": (False, "it can cut a prompt inside a media item"),
            "enforce_handshake_compat": (True, "the router pairs only workers that agree"),
        },
    )
    if fields.setdefault("kv_buffer_device", on) not in (on, "cpu"):
        raise unsupported(_FLAG, f"kv_buffer_device cannot be {fields['kv_buffer_device']!r} on {on}")
    return KVTransferConfig(**fields, kv_port=config.kv_port)
