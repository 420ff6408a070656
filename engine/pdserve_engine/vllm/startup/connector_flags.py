"""Builds an engine's KV connectors from the worker's role, the flags of its tiers and `--kv-transfer-config`."""

import argparse
import dataclasses
import math
from typing import Any

from vllm.config import KVTransferConfig

from pdserve_engine.config import EngineConfig
from pdserve_engine.errors import unsupported
from pdserve_engine.process.device import Device
from pdserve_engine.vllm.compat.tiers import regions

_COMPAT = "pdserve_engine.vllm.compat"
_TIERS = f"{_COMPAT}.tiers.connector"
_FLAG, _EXTRA, _MODULE = "kv_transfer_config", "kv_connector_extra_config", "kv_connector_module_path"
_NIXL, _OFFLOADING, _SEVERAL = "NixlConnector", "OffloadingConnector", "MultiConnector"
# vLLM's own examples give these settings. They allow what the role needs, so they are dropped and not refused.
_SYNONYMS = (("kv_role", "kv_both"), ("kv_connector", "NixlPullConnector"))
# KV goes through RAM on its way to the disk and back.
_RAM_FOR_DISK_GIB = 4

Json = dict[str, Any]


def _merge(given: Json, required: dict[str, tuple[Any, str]]) -> Json:
    for name, (value, reason) in required.items():
        if given.get(name, value) != value:
            raise unsupported(_FLAG, f"{name} cannot be {given[name]!r}, since {reason}")
    return given | {name: value for name, (value, _) in required.items()}


def _checked(given: Any) -> Json:
    if not isinstance(given, dict):
        raise unsupported(_FLAG, "it has to be a JSON object, and so has each of its connectors")
    if unknown := given.keys() - {field.name for field in dataclasses.fields(KVTransferConfig)}:
        raise unsupported(_FLAG, f"vLLM has no setting {min(unknown)!r}")
    if "kv_port" in given and _is_nixl(given):
        raise unsupported(_FLAG, "kv_port cannot be given here; use --kv-port")
    if given.get("engine_id") is not None:
        raise unsupported(_FLAG, "engine_id cannot be given, since a restarted worker has to be a new peer")
    return {name: value for name, value in given.items() if name != "engine_id"}


def _is_nixl(given: Json) -> bool:
    return given.get("kv_connector", _NIXL) in (_NIXL, "NixlPullConnector")


def _for_role(given: Json, config: EngineConfig) -> Json:
    required = {
        "kv_role": ("kv_producer" if config.role == "prefill" else "kv_consumer", f"this is a {config.role} worker"),
        "kv_load_failure_policy": ("fail", "recomputing would need the media, which decode does not have"),
    }
    return _merge({name: value for name, value in given.items() if (name, value) not in _SYNONYMS}, required)


def _nixl(given: Json, config: EngineConfig, on: Device) -> Json:
    fields = _merge(
        _for_role(given, config),
        {
            "kv_connector": (_NIXL, f"decode pulls the KV over NIXL: list others beside it in a {_SEVERAL}"),
            _MODULE: (f"{_COMPAT}.core.connector", "the worker needs its own connector"),
        },
    )
    fields[_EXTRA] = _merge(
        dict(given.get(_EXTRA) or {}),
        {
            "kv_lease_duration": (config.lease_seconds, "--kv-lease sets it"),
            "bidirectional_kv_xfer": (False, "it reuses decode's KV without comparing the tokens"),
            "mamba_checkpoint_backoff": (False, "it can cut a prompt inside a media item"),
            "enforce_handshake_compat": (True, "the router pairs only workers that agree"),
        },
    )
    if fields.setdefault("kv_buffer_device", on) not in (on, "cpu"):
        raise unsupported(_FLAG, f"kv_buffer_device cannot be {fields['kv_buffer_device']!r} on {on}")
    return fields | {"kv_port": config.kv_port}


def _tiers(others: list[Json], args: argparse.Namespace, config: EngineConfig) -> list[Json]:
    """The other connectors, with those that the flags add. vLLM's offloading connector becomes our subclass of it."""
    gib, others = args.kv_offloading_size, [{"kv_role": "kv_both", **each} for each in others]
    listed = [each for each in others if each["kv_connector"] == _OFFLOADING and not each.get(_MODULE)]
    if gib is not None and not 0 < gib < math.inf:
        raise unsupported("kv_offloading_size", "it must be above 0")
    if len(listed) + (gib is not None) > 1:
        raise unsupported(_FLAG, f"give one {_OFFLOADING} or --kv-offloading-size, and not several")
    if args.kv_offloading_backend == "lmcache":
        if gib is None:
            raise unsupported("kv_offloading_backend", "it needs --kv-offloading-size")
        gib, others = None, [*others, {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}]
    if not listed and (gib or config.kv_cache_dir):
        ram = {"cpu_bytes_to_use": int((gib or _RAM_FOR_DISK_GIB) * (1 << 30))}
        others += (listed := [{"kv_connector": _OFFLOADING, "kv_role": "kv_both", _EXTRA: ram}])
    for each in listed:
        each |= {_MODULE: _TIERS, _EXTRA: dict(each.get(_EXTRA) or {})}
        if config.kv_cache_dir:
            _add_disk(each[_EXTRA])
    return others


def _add_disk(settings: Json) -> None:
    if settings.get("spec_name", "CPUOffloadingSpec") not in ("CPUOffloadingSpec", "TieringOffloadingSpec"):
        raise unsupported("kv_cache_dir", f"it cannot be added to the spec {settings['spec_name']!r}")
    disk = {"type": "DiskTier", "module_path": f"{_COMPAT}.tiers.disk"}
    settings |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [disk, *settings.get("secondary_tiers", ())]}


def connector_config(given: Any, args: argparse.Namespace, config: EngineConfig, on: Device) -> KVTransferConfig:
    """Builds the engine's connectors. `given` is the flag's JSON, which may leave out all that the role settles."""
    outer, listed = {}, [given := _checked(given)]
    if given.get("kv_connector") == _SEVERAL:
        outer = _merge(_for_role(given, config), {_MODULE: (None, "the worker needs vLLM's own")})
        extra = dict(outer.pop(_EXTRA, None) or {})
        if not isinstance(children := extra.pop("connectors", None), list) or extra:
            raise unsupported(_FLAG, f"a {_SEVERAL} takes a list of connectors, and no other setting")
        listed = list(map(_checked, children))
    ours = [each for each in listed if _is_nixl(each) or not outer]
    if len(ours) > 1:
        raise unsupported(_FLAG, f"list {_NIXL} once")
    nixl = _nixl(next(iter(ours), {}), config, on)
    if not (others := _tiers([each for each in listed if each not in ours], args, config)):
        return KVTransferConfig(**nixl)
    # The first connector that has some of a prompt does the whole load, and a hand-off has to be read.
    shared = {name: value for name, value in nixl.items() if name not in (_MODULE, _EXTRA)}
    fields = shared | outer | {"kv_connector": _SEVERAL, _EXTRA: {"connectors": [nixl, *others]}}
    return KVTransferConfig(**fields, engine_id=regions.new_engine_id())


def connectors(config: KVTransferConfig | None) -> list[Json]:
    """The settings of the connectors beside NIXL."""
    return config.kv_connector_extra_config["connectors"][1:] if config and config.kv_connector == _SEVERAL else []


def offloading(config: KVTransferConfig | None) -> Json | None:
    """The settings of vLLM's offloading connector, if the engine has it."""
    return next((each[_EXTRA] for each in connectors(config) if each.get(_MODULE) == _TIERS), None)
