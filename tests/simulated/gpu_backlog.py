"""Room against CUDA's scheduler: what a choice is charged, and how full decode runs under a backlog."""

import json

import pytest

from pdserve.contract.capacity import Capacity
from tests.simulated import backlog, virtual_time
from tests.simulated.engine import TOKEN, Engine, resolve
from tests.simulated.prefill import handoff, holders_clock  # noqa: F401

CONTEXT = 16384


def decode(model, block_size, *flags, **text_config):
    overrides = json.dumps({"text_config": {"max_position_embeddings": CONTEXT, **text_config}})
    flags = (f"--max-model-len={CONTEXT}", f"--block-size={block_size}", f"--hf-overrides={overrides}", *flags)
    return resolve("decode", "--language-model-only", "--max-num-batched-tokens=2048", *flags, model=model)


# The layers are in the proportions of Gemma 3, Llama 4 and Qwen3.5.
MODELS = {
    "dense": (["full"], lambda *flags: decode("Qwen3-VL-random", 16, *flags)),
    "sliding window": (["window"] * 5 + ["full"], lambda *flags: decode("gemma3", 16, *flags, sliding_window=1024)),
    "chunked": (
        ["chunk"] * 3 + ["full"],
        lambda *flags: decode(
            "Qwen3-VL-random", 16, "--no-disable-hybrid-kv-cache-manager", *flags, attention_chunk_size=2048
        ),
    ),
    "hybrid": (["state"] * 3 + ["full"], lambda *flags: decode("qwen3_5", 528, *flags)),
}


@pytest.mark.parametrize("model", MODELS)
def test_a_choice_is_charged_what_the_scheduler_allocates_and_loads(model):
    layers, settings = MODELS[model]
    engine = Engine(settings("--num-gpu-blocks-override=8000"), layers)
    footprint = engine.kv_cache.footprint(block_bytes=1)
    assert len(footprint.groups) == len(layers)

    def peak(name, token_ids, transfer):
        engine.add(name, token_ids, 8, transfer)
        most = 0
        while not engine.outputs[name].finish:
            engine.step()
            most = max(most, round(engine.usage * engine.blocks))
        engine.run()
        return most

    for length in (5, 527, 528, 1023, 1039, 1040, 2047, 2048, 5000, 16000):
        loaded = peak(f"loaded {length}", [length] * length + [TOKEN], handoff(length))
        assert sum(map(len, engine.loads[f"loaded {length}"])) == footprint.load_bytes(length), length
        assert 0 <= Capacity.needed(footprint, 1, length, loads=True).blocks - loaded <= len(layers), length
        computed = peak(f"computed {length}", [length + 20000] * length, None)
        charged = Capacity.needed(footprint, 1, length, loads=False).blocks
        assert computed <= charged <= 1.3 * computed + 2 * len(layers), length


@pytest.mark.parametrize(
    ("model", "ranks", "flags", "short_of"),
    [
        ("dense", 1, "--num-gpu-blocks-override=6000", "blocks"),
        ("sliding window", 1, "--num-gpu-blocks-override=16000", "blocks"),
        ("hybrid", 1, "--num-gpu-blocks-override=320", "blocks"),
        ("dense", 8, "--num-gpu-blocks-override=3000", "blocks"),
        ("dense", 8, "--num-gpu-blocks-override=6000 --max-num-seqs=64 --max-num-active-seqs=12", "sequences"),
    ],
)
def test_a_backlog_fills_decode_as_it_fills_plain_vllm_and_no_handoff_expires(model, ranks, flags, short_of):
    (layers, settings), traffic = MODELS[model], backlog.Traffic()
    settings = settings(*flags.split())
    plain, fleet = backlog.plain(settings, layers, traffic), backlog.Fleet(settings, layers, ranks, traffic)
    ours = virtual_time.run(fleet.run())
    print(f"{model}, {ranks}: {ours} of {plain}; the longest of {len(fleet.waits)} waits was {max(fleet.waits):.1f} s")
    assert not fleet.expired
    assert getattr(ours, short_of) >= 0.9 * getattr(plain, short_of)
