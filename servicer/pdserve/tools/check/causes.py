"""Why KV may move slowly between two workers, from what each says of its host."""

from collections.abc import Iterator

from pdserve_proto.v1 import worker_pb2 as wb


def on_gpus(info: wb.WorkerInfo) -> bool:
    return info.pairing.get("device") == "cuda"


def of_a_slow_link(prefill: wb.WorkerInfo, decode: wb.WorkerInfo) -> list[str]:
    """Lists the likely causes of a slow link between two workers. It is empty if they know of none."""
    ours, theirs = prefill.kv_path, decode.kv_path
    if not (ours.host_id and theirs.host_id):
        return []
    if ours.host_id != theirs.host_id:
        return list(_against_rdma(ours, theirs))
    return list(_against_cuda_ipc(ours, theirs)) if on_gpus(decode) else []


def _against_cuda_ipc(prefill: wb.KvPath, decode: wb.KvPath) -> Iterator[str]:
    if prefill.pid_namespace != decode.pid_namespace:
        yield "the workers share a host but no PID namespace, which CUDA IPC needs"
    if not set(prefill.gpus) <= set(decode.gpus):
        yield "the workers share a host but decode's container lacks prefill's GPUs, which CUDA IPC needs"
    for role, path in (("prefill", prefill), ("decode", decode)):
        if not path.cuda_ipc:
            yield f"{role}'s UCX_TLS leaves out cuda_ipc"


def _against_rdma(prefill: wb.KvPath, decode: wb.KvPath) -> Iterator[str]:
    for role, path in (("prefill", prefill), ("decode", decode)):
        yield from (f"{role} cannot use its RDMA devices: {problem}" for problem in path.rdma_problems)
        if not (path.rdma_networks or path.rdma_problems):
            yield f"{role} sees no RDMA device, so KV crosses between the hosts over TCP"
    ours, theirs = prefill.rdma_networks, decode.rdma_networks
    if ours and theirs and set(ours).isdisjoint(theirs):
        yield f"prefill's RDMA ports are on {' and '.join(ours)}, and decode's on {' and '.join(theirs)}"
