"""Gives vLLM's CPU build the two collectives that data-parallel experts need. Load it as `--worker-extension-cls`."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def _all_gatherv(self, tensors, dim=0, sizes=None):
    if isinstance(tensors, torch.Tensor):
        return _all_gatherv(self, [tensors], dim)[0]
    by_rank = [None] * self.world_size
    torch.distributed.all_gather_object(by_rank, [each.clone() for each in tensors], group=self.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*by_rank, strict=True)]


def _reduce_scatterv(self, tensor, dim=0, sizes=None):
    torch.distributed.all_reduce(total := tensor.clone(), group=self.cpu_group)
    return total.split(sizes, dim)[self.rank_in_group]


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv


class Extension:
    """vLLM imports this class in each rank's process, which is all that it is for."""
