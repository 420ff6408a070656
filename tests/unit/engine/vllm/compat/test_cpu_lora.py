"""vLLM's CPU kernels give an adapter's weights only to its own tokens."""

import pytest
import torch
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from pdserve_engine.vllm.compat.core import cpu_lora

ADAPTER = 7


@pytest.mark.parametrize("is_prefill", [True, False])
@pytest.mark.parametrize("layer", ["linear", "embedding", "logits"])
def test_a_base_models_token_is_left_alone_beside_an_adapters(layer, is_prefill):
    cpu_lora.mend_kernels()
    kernels, tokens = PunicaWrapperCPU(8, 8, "cpu"), (ADAPTER, 0, ADAPTER)
    kernels.update_metadata(LoRAMapping(tokens, tokens, is_prefill), [ADAPTER], 1, 16)
    output, inputs, weights = torch.ones(3, 2), torch.ones(3, 2), torch.ones(1, 1, 2, 2)
    if layer == "linear":
        kernels.add_lora_linear(output, inputs, (weights,), (weights,), 1, (2,))
    elif layer == "logits":
        kernels.add_lora_logits(output, inputs, weights, weights, 1)
    else:
        kernels.add_lora_embedding(output, 2 * inputs, weights)
    assert output.tolist() == [[5, 5], [1, 1], [5, 5]]
