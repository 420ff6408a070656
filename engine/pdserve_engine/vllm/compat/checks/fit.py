"""Checks our calls, and the structures that we decode, against the installed vLLM, before any weights are loaded."""

import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any

from pdserve_engine.vllm.compat import decoded
from pdserve_engine.vllm.compat.checks import calls
from pdserve_engine.vllm.compat.releases import Release


def _of_call(call: calls.Call) -> str | None:
    try:
        target = pkgutil.resolve_name(call.target)
    except (AttributeError, ImportError):
        owner, _, name = call.target.rpartition(".")
        # What a constructor stores on an instance has no signature until then.
        return None if call.on_instance and name in pkgutil.resolve_name(owner).__init__.__code__.co_names else "gone"
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):  # The target is a property, or compiled code.
        return None
    return call.misfit(signature)


def _keys(function: Any) -> set[str]:
    """A function's string constants, which include the keys of each dictionary that it writes."""
    constants = inspect.unwrap(function).__code__.co_consts
    return {key for each in constants for key in (each if isinstance(each, tuple) else (each,)) if isinstance(key, str)}


def _of_structure(structure: decoded.Structure) -> Iterator[str]:
    try:
        owner = pkgutil.resolve_name(structure.owner)
    except (AttributeError, ImportError):
        yield "gone"
        return
    theirs = inspect.get_annotations(owner) if inspect.isclass(owner) else dict.fromkeys(_keys(owner))
    for name, kind in structure.fields.items():
        if name not in theirs:
            yield f"no field {name!r}"
        elif kind and theirs[name] and theirs[name] != kind:
            yield f"{name!r} is of another type, {inspect.formatannotation(theirs[name])}"


def misfits(release: Release) -> Iterator[str]:
    for call in calls.made_on(release):
        if problem := _of_call(call):
            yield f"{call.target} does not fit our call at {call.place} ({problem})"
    for structure in decoded.structures(release):
        yield from (f"{structure.owner} does not fit what we decode ({why})" for why in _of_structure(structure))
