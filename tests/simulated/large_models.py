"""Folders with the settings of large models and no weights. The tokenizer is the tiny models'."""

import shutil

import transformers as hf

from scripts import models

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
_LONG = {"max_position_embeddings": 131072}

# The defaults of most of these classes are a published model's sizes.
CONFIGS = {
    "LlamaForCausalLM": lambda: hf.LlamaConfig(**_LLAMA_70B, num_key_value_heads=8, **_LONG),
    "DeepseekV3ForCausalLM": lambda: hf.DeepseekV3Config(quantization_config=_FP8, **_ROUTING, **_LONG),
    "GptOssForCausalLM": hf.GptOssConfig,
    "NemotronHForCausalLM": lambda: hf.NemotronHConfig(**_LONG),
    "Qwen3_5MoeForConditionalGeneration": lambda: hf.Qwen3_5MoeConfig(text_config={"mtp_num_hidden_layers": 1}),
    "Qwen3VLMoeForConditionalGeneration": hf.Qwen3VLMoeConfig,
    "Glm4vMoeForConditionalGeneration": hf.Glm4vMoeConfig,
}


def write(architecture, parent):
    config, folder = CONFIGS[architecture](), parent / architecture
    config.architectures, config.dtype = [architecture], "bfloat16"
    config.save_pretrained(folder)
    for file in models.qwen3_vl().glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder
