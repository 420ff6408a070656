"""Lines in the shapes of vLLM's recipes and llm-d's guides, through `--dry-run`, on models of their size and kind."""

import os
import re
import shlex
from unittest import mock

import pytest

from pdserve.cli import main
from pdserve.transport import net
from pdserve_engine.errors import SetupError
from pdserve_engine.vllm.startup import environment
from tests.simulated import large_models

# These addresses are only bound for a moment, or not at all.
HERE, LEADER = "127.0.0.8", "127.0.0.9"
NIXL = """--kv_transfer_config '{"kv_connector": "NixlConnector", "kv_role": "%s", "kv_load_failure_policy": "fail"}'"""
WIDE = f"""--enable-expert-parallel --tensor-parallel-size 1 --data-parallel-size 16 --data-parallel-size-local 8
    --data-parallel-address {LEADER} --data-parallel-rpc-port 5555 {NIXL % "kv_both"}"""

# Each has a command, a model, flags, parts of the report, and the flags that get a note.
LINES = {
    "dense, on one machine": (
        "up",
        "LlamaForCausalLM",
        """--tensor-parallel-size 4 --kv-cache-dtype fp8 --async-scheduling --no-enable-prefix-caching
        --max-num-batched-tokens 8192 --compilation-config '{"pass_config": {"eliminate_noops": true}}'
        --enable-auto-tool-choice --tool-call-parser llama3_json --api-server-count 4""",
        ["GPUs 0,1,2,3", "GPUs 4,5,6,7", "tensor 4", "dtype fp8, prefix cache off", "8,192 tokens on each rank"],
        ["--api-server-count"],
    ),
    "experts with a sliding window, as a prefill worker": (
        "prefill",
        "GptOssForCausalLM",
        f"""--tensor-parallel-size 2 --kv-cache-dtype fp8 --max-cudagraph-capture-size 2048 --stream-interval 20
        --max-num-batched-tokens 8192 --tool-call-parser openai --enable-auto-tool-choice {NIXL % "kv_producer"}""",
        ["GptOssForCausalLM", "tensor 2", "GPUs here 2"],
        [],
    ),
    "wide experts, with a port for each rank": (
        "prefill",
        "DeepseekV3ForCausalLM",
        f"""{WIDE} --data-parallel-start-rank 0 --data-parallel-multi-port-external-lb --gpu-memory-utilization 0.80
        --data-parallel-supervisor-port PORT --disable-access-log-for-endpoints=/health,/metrics
        --moe-backend deep_gemm --all2all-backend deepep_high_throughput""",
        ["in fp8", "data 16, expert 16", "data ranks here 0 to 7", "80% of the memory", "gRPC 127.0.0.1:"],
        ["--data-parallel-multi-port-external-lb"],
    ),
    "wide experts, with hybrid balancing": (
        "decode",
        "DeepseekV3ForCausalLM",
        f"""{WIDE} --data-parallel-start-rank 8 --data-parallel-hybrid-lb --api-server-count 8 --trust-remote-code
        --disable-uvicorn-access-log --max-num-batched-tokens 256 --max-num-seqs 256 --enable-dbo
        --dbo-decode-token-threshold 32 --all2all-backend deepep_low_latency --enable-eplb
        --eplb-config '{{"window_size": "1000", "step_interval": "3000", "num_redundant_experts": "32"}}'
        --compilation_config '{{"cudagraph_mode": "FULL_DECODE_ONLY"}}'""",
        ["data ranks here 8 to 15", "GPUs here 8", f"KV transfers {HERE}, port", "256 sequences and 256 tokens"],
        ["--api-server-count"],
    ),
    "Mamba2 hybrid": (
        "up",
        "NemotronHForCausalLM",
        """--tensor-parallel-size 4 --kv-cache-dtype fp8 --trust-remote-code --served-model-name nemotron
        --mamba-ssm-cache-dtype float32 --enable-auto-tool-choice --tool-call-parser qwen3_xml
        --reasoning-parser nemotron_v3 --host 127.0.0.1""",
        ["NemotronHForCausalLM", "tensor 4"],
        [],
    ),
    "gated delta net hybrid, with pictures and speculation": (
        "decode",
        "Qwen3_5MoeForConditionalGeneration",
        """-dp 8 --enable-expert-parallel --mm-encoder-tp-mode data --mm-processor-cache-type shm
        --reasoning-parser qwen3 --enable-prefix-caching
        --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'""",
        ["data 8, expert 8", "prefix cache on", "mtp, to a depth of 1"],
        ["--mm-processor-cache-type"],
    ),
    "vision, with experts": (
        "prefill",
        "Qwen3VLMoeForConditionalGeneration",
        """--tensor-parallel-size 8 --mm-encoder-tp-mode data --enable-expert-parallel --async-scheduling
        --limit-mm-per-prompt.video 0 --max-model-len 128000 --gpu-memory-utilization 0.95 --max-num-seqs 128""",
        ["tensor 8, expert 8", "context of 128,000 tokens", "128 sequences"],
        [],
    ),
    "vision, with tools": (
        "up",
        "Glm4vMoeForConditionalGeneration",
        """--tensor-parallel-size 4 --tool-call-parser glm45 --reasoning-parser glm45 --enable-auto-tool-choice
        --enable-expert-parallel --allowed-local-media-path / --mm-encoder-tp-mode data
        --mm-processor-cache-type shm""",
        ["tensor 4, expert 4", "GPUs 4,5,6,7"],
        ["--allowed-local-media-path", "--mm-processor-cache-type"],
    ),
}


@pytest.fixture
def dry_run(tmp_path, capsys):
    def run(command, architecture, flags):
        ports = "--grpc-port PORT" if command == "up" else ""
        flags = re.sub("PORT", lambda _: str(net.free_port()), f"--port PORT {ports} {flags}")
        args = main.parse([command, str(large_models.write(architecture, tmp_path)), *shlex.split(flags), "--dry-run"])
        assert args.run(args) == 0
        return re.sub(" +", " ", capsys.readouterr().out)

    with mock.patch.dict(os.environ, {environment.KV_HOST: HERE, environment.KV_PORT: str(net.free_kv_port())}):
        yield run


@pytest.mark.parametrize(("command", "architecture", "flags", "parts", "noted"), LINES.values(), ids=LINES)
def test_a_published_line_passes(dry_run, command, architecture, flags, parts, noted):
    report = dry_run(command, architecture, flags)
    assert [part for part in parts if part not in report] == [], report
    assert re.findall(r"^Note: (--\S+)", report, re.MULTILINE) == noted


@pytest.mark.parametrize("command", ["up", "decode"])
def test_a_dry_run_gives_the_refusals_of_every_stage_at_once(dry_run, command):
    flags = """--tls-cert absent.pem --nope --root-path /a --kv-transfer-config.engine_id fixed --tool-call-parser nope
        --lora-modules a=b -dp 16"""
    with pytest.raises(SetupError) as caught:
        dry_run(command, "LlamaForCausalLM", flags)
    for part in ("TLS certificate", "--nope", "--root-path", "engine_id", "parser", "--enable-lora", "16 GPUs"):
        assert any(part in problem for problem in caught.value.args), (part, caught.value.args)
    assert len(set(caught.value.args)) == len(caught.value.args)


def test_a_size_that_does_not_fit_the_model_comes_with_the_refused_flags(dry_run):
    with pytest.raises(SetupError, match=r"(?s)--root-path.*divisible by tensor parallel size \(3\)"):
        dry_run("prefill", "LlamaForCausalLM", "--root-path /a -tp 3")
