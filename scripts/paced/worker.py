"""The class for vLLM's `--worker-cls`. It books each step on an emulated GPU, and answers with common words.

It has one rank, and ignores sampling: it gives no logprobs and follows no grammar.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.forward_context import set_forward_context
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput, make_empty_encoder_model_runner_output
from vllm.v1.worker.cpu_worker import CPUWorker

from scripts.paced import pace, scheduling
from scripts.paced.transfers import Transfers

_WORDS = 4096
_STRIDE = 7919
_SEED_TOKENS = 64


def _word_ids(model: Path) -> list[int]:
    """Tokens that are a space and a word. Text made of them tokenizes back to them, as a real answer usually does."""
    vocabulary = json.loads((model / "tokenizer.json").read_bytes())["model"]["vocab"]
    return sorted(number for token, number in vocabulary.items() if re.fullmatch("Ġ[a-z]{3,}", token))[:_WORDS]


@dataclass(frozen=True, slots=True)
class _Request:
    prompt_tokens: int
    media: Sequence[Any]
    seed: int
    """Makes the answers to different prompts differ."""


class _Running(AsyncModelRunnerOutput):  # type: ignore[misc]
    """A step that the GPU has yet to finish. The scheduler prepares the next one meanwhile."""

    def __init__(self, output: Any, ends: float, then: Callable[[], None] | None) -> None:
        self._output = output
        self._ends = ends
        self._then = then

    def get_output(self) -> Any:
        time.sleep(max(0, self._ends - time.perf_counter()))
        if self._then:
            self._then()
        return self._output


class Worker(CPUWorker):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        if vllm_config.parallel_config.distributed_executor_backend != "uni":
            raise ValueError("the paced worker needs one rank, and VLLM_ENABLE_V1_MULTIPROCESSING=0")
        # The engine core shares this config, and builds its scheduler after its worker.
        scheduling.keep_async()
        vllm_config.scheduler_config.async_scheduling = True
        super().__init__(vllm_config, *args, **kwargs)
        self.__words = _word_ids(Path(vllm_config.model_config.tokenizer))
        self.__requests: dict[str, _Request] = {}
        self.__gpu, self.__transfers = pace.Timeline(), Transfers(vllm_config)
        self.__running: _Running | None = None
        embeddings = vllm_config.ec_transfer_config
        self.__saves = bool(embeddings and embeddings.is_ec_producer)
        self.__only_encodes = self.__saves and not embeddings.is_ec_consumer

    def execute_model(self, step: Any) -> Any:
        for request_id in step.finished_req_ids:
            self.__requests.pop(request_id, None)
        if not step.total_num_scheduled_tokens:
            return ModelRunnerOutput([], {}, sampled_token_ids=[], kv_connector_output=self.__move_kv(step))
        cached = self.__admit(step)
        sequences = {name: (cached[name], new) for name, new in step.num_scheduled_tokens.items()}
        encoded = step.scheduled_encoder_inputs.items()
        items = [self.__requests[name].media[number] for name, numbers in encoded for number in numbers]
        media_tokens = sum(item.mm_position.length for item in items)
        save = functools.partial(self.__save, items) if items and self.__saves else None
        if self.__only_encodes:
            ends = self.__gpu.book(time.perf_counter(), pace.encoder_seconds(media_tokens))
            return _Running(make_empty_encoder_model_runner_output(step), ends, save)
        ends = self.__gpu.book(time.perf_counter(), pace.step_seconds(sequences.values(), media_tokens))
        output = ModelRunnerOutput(
            list(sequences),
            {name: place for place, name in enumerate(sequences)},
            sampled_token_ids=[self.__sample(name, before + new) for name, (before, new) in sequences.items()],
            kv_connector_output=self.__move_kv(step),
        )
        self.__running = _Running(output, ends, save)
        return None

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self.__running

    def __admit(self, step: Any) -> dict[str, int]:
        """Notes the step's new requests, and returns how many tokens of each scheduled request have KV."""
        known = step.scheduled_cached_reqs
        cached = dict(zip(known.req_ids, known.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            prompt = new.prompt_token_ids
            self.__requests[new.req_id] = _Request(len(prompt), new.mm_features, sum(prompt[-_SEED_TOKENS:]))
            cached[new.req_id] = new.num_computed_tokens
        return cached

    def __sample(self, request_id: str, position: int) -> list[int]:
        request = self.__requests[request_id]
        if position < request.prompt_tokens:
            return []
        return [self.__words[(request.seed + position * _STRIDE) % len(self.__words)]]

    def __move_kv(self, step: Any) -> Any:
        if (metadata := step.kv_connector_metadata) is None:
            return None
        self.__transfers.start(metadata)
        get_kv_transfer_group().handle_preemptions(metadata)
        with set_forward_context(None, self.vllm_config), self.model_runner.maybe_get_kv_connector_output(step) as kv:
            pass
        return kv

    def __save(self, items: Sequence[Any]) -> None:
        """Gives the connector embeddings of the emulated model's size."""
        for item in items:
            zeros = torch.zeros(item.mm_position.get_num_embeds(), pace.EMBEDDING_SIZE, dtype=torch.bfloat16)
            self.model_runner.maybe_save_ec_to_connector({item.identifier: zeros}, item.identifier)
