"""Which workers can serve a request together, and why others cannot."""

from collections.abc import Mapping

from pdserve_proto.v1 import worker_pb2 as wb


def differences(own: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """The pairing facts on which two workers disagree."""
    names = [name for name in sorted({*own, *theirs}) if own.get(name) != theirs.get(name)]
    return [f"{name} ({own.get(name)} here, {theirs.get(name)} there)" for name in names]


def _divides(one: int, other: int) -> bool:
    return max(one, other) % max(1, min(one, other)) == 0


def misfit(prefill: wb.KvShape, decode: wb.KvShape) -> str:
    """Why NIXL's handshake would refuse this pair, if it would."""
    ours, theirs = prefill.tensor_parallel_size, decode.tensor_parallel_size
    sizes = f"tensor-parallel size {ours} on prefill and {theirs} on decode"
    replicated = ours > prefill.kv_heads
    converts = prefill.layout != decode.layout and prefill.layout == decode.converts_layout
    if not _divides(ours, theirs):
        return f"{sizes}: one must divide the other"
    if ours > theirs and replicated and not (prefill.latent or prefill.recurrent):
        return f"{sizes}: prefill's may not exceed both decode's and the {prefill.kv_heads} KV heads"
    if prefill.layout != decode.layout and not (prefill.latent or converts):
        return f"KV cache layout {prefill.layout} on prefill and {decode.layout} on decode: see VLLM_KV_CACHE_LAYOUT"
    if ours != theirs and not (prefill.latent or replicated or decode.contiguous_heads or converts):
        return f"{sizes}: the KV cache layout {decode.layout} cannot be split by head"
    return _context_misfit(prefill, decode)


def _context_misfit(prefill: wb.KvShape, decode: wb.KvShape) -> str:
    ours, theirs = prefill.context_parallel_size, decode.context_parallel_size
    sizes = f"decode-context-parallel size {ours} on prefill and {theirs} on decode"
    if not _divides(ours, theirs):
        return f"{sizes}: one must divide the other"
    if prefill.recurrent and ours != theirs:
        return f"{sizes}: a recurrent state needs them equal"
    if prefill.pipeline_parallel_size > 1 and max(ours, theirs) > 1:
        return f"{sizes}: pipeline-parallel prefill needs both to be 1"
    return ""


def encoder_misfit(encoder: wb.WorkerInfo, prefill: wb.WorkerInfo) -> str:
    """Why this prefill worker cannot use this encoder's embeddings, if it cannot."""
    theirs = {name: prefill.pairing.get(name, "") for name in encoder.pairing}
    return ", ".join(differences(encoder.pairing, theirs)) or "it takes no embeddings" * (not prefill.takes_embeddings)
