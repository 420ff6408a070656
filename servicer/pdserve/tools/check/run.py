"""Tries every pair of a router's workers, one request at a time and past every cache."""

import math
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pdserve.client import Answer, Client
from pdserve.tools.check import cases, causes, judge
from pdserve.tools.check.cases import Case
from pdserve_engine.errors import Kind, ServeError
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import router_pb2
from pdserve_proto.v1 import worker_pb2 as wb

_REQUEST_SECONDS = 600
_BUSY_WAITS = (1, 2, 4, 8)
_STORE_WAITS = (0, 0.2, 1, 3)
_SHARE_OF_CACHE = 4
_TRANSFER_TOKENS, _TRANSFER_TRIES = (512, 2048, 8192), 3
# No longer prompt is timed once decode takes this long to compute one, since that slows down its live streams.
_LONG_ENOUGH_SECONDS = 0.25
# Between GPUs, TCP stays below this rate, and RDMA and CUDA IPC go well beyond it.
_FAST_BYTES_PER_SECOND = 5e9


@dataclass(frozen=True)
class Result:
    case: str
    verdict: judge.Verdict | Literal["failed", "skipped"]
    logprob_difference: float | None = None
    """The largest difference in logprob over the case's tries, or None if it is not finite."""
    reason: str = ""


@dataclass(frozen=True)
class TransferTiming:
    """Decode's time to its first token when it loads a long prompt's KV, and when it computes it: the best of a few."""

    tokens: int
    kv_bytes: int
    load_seconds: float
    compute_seconds: float

    @property
    def bytes_per_second(self) -> float:
        return self.kv_bytes / self.load_seconds

    @property
    def pays(self) -> bool:
        return self.load_seconds <= self.compute_seconds / 2


@dataclass
class PairReport:
    """What the check found for one prefill worker with one decode worker."""

    prefill: str
    decode: str
    tolerance: float
    results: list[Result] = field(default_factory=list)
    transfer: TransferTiming | None = None
    warnings: list[str] = field(default_factory=list)
    link_causes: list[str] = field(default_factory=list)
    """The likely causes of a slow link. It is empty if the link is fast enough."""

    def count(self, *verdicts: str) -> int:
        return sum(result.verdict in verdicts for result in self.results)

    @property
    def passed(self) -> bool:
        return not self.count("wrong", "failed") and bool(self.count("same", "noise"))


class _Decode:
    """Sends probes to one decode worker. Its answers alone are kept, to compare with those of each prefill partner."""

    def __init__(self, client: Client, info: wb.WorkerInfo) -> None:
        self._client = client
        self._id = info.worker_id
        self._source: Sequence[int] = ()
        self._alone: dict[tuple[Case, int], Answer] = {}

    def _send(self, request: pb.GenerateRequest, salt: str = "", **route: Any) -> Answer:
        request.request_id, request.cache_salt = "check", salt or secrets.token_hex(12)
        probe = router_pb2.ProbeRequest(request=request, decode_worker_id=self._id, **route)
        for seconds in _BUSY_WAITS:
            try:
                return self._client.probe(probe, timeout=_REQUEST_SECONDS)
            except ServeError as error:
                if error.kind is not Kind.OVERLOADED:
                    raise
            time.sleep(seconds)
        return self._client.probe(probe, timeout=_REQUEST_SECONDS)

    def ask(self, case: Case, number: int, prefill_id: str = "", encoder_id: str = "") -> Answer:
        if not self._source:
            sampling = pb.SamplingOptions(max_tokens=1, temperature=0)
            self._source = self._send(pb.GenerateRequest(text=cases.SOURCE_TEXT, sampling=sampling)).prompt.token_ids
        route = {"prefill_worker_id": prefill_id, "encoder_worker_id": encoder_id}
        resume_after = case.resume_after_tokens if prefill_id else 0
        return self._send(case.request(self._source, number), resume_after_tokens=resume_after, **route)

    def from_tier(self, case: Case, number: int, prefill_id: str) -> Answer:
        """Asks until the KV that the first request has stored comes back, or until that has taken too long."""
        request, salt = case.request(self._source, number), secrets.token_hex(12)
        for seconds in _STORE_WAITS:
            time.sleep(seconds)
            answer = self._send(request, salt, prefill_worker_id=prefill_id, tier=case.tier)
            if answer.summary.usage.cached_tokens:
                break
        return answer

    def alone(self, case: Case, number: int) -> Answer:
        if (case, number) not in self._alone:
            self._alone[case, number] = self.ask(case, number)
        return self._alone[case, number]


def _wait(answer: Answer) -> float:
    return answer.summary.legs[-1].first_token_seconds


class _Pair:
    def __init__(
        self, prefill: router_pb2.Member, decode: router_pb2.Member, asker: _Decode, encoders: Mapping[str, str]
    ) -> None:
        """`encoders` has the id of each encoder to try, by its address."""
        self.report = PairReport(prefill.address, decode.address, judge.tolerance(decode.info.pairing))
        self._prefill_id = prefill.info.worker_id
        self._info = decode.info
        self._decode = asker
        self._encoders = encoders
        self._cases = [*cases.cases(decode.info), *cases.from_tiers(decode.info, prefill.status.tiers)]
        self._cases += [Case(encoder=address) for address in encoders if decode.info.takes_pictures]
        self._causes = causes.of_a_slow_link(prefill.info, decode.info)
        # A probe takes only a part of each KV cache, and leaves the rest to live requests.
        room = min(prefill.info.kv_tokens, decode.info.kv_tokens) // _SHARE_OF_CACHE
        self._longest = min(room, decode.info.max_model_len - cases.ANSWER_TOKENS)

    def run(self, show: Callable[[str], None]) -> PairReport:
        report, doing = self.report, ""
        try:
            for case in self._cases:
                show(f"{report.prefill} to {report.decode}: {(doing := case.name)}")
                report.results.append(self._try(case))
            doing = "timing the transfer"
            self._time_transfer()
        except ServeError as error:  # Every further request would only wait for the same failure.
            report.results.append(Result(doing, "failed", reason=error.message))
        return report

    def _try(self, case: Case) -> Result:
        if case.tokens > self._longest:
            return Result(case.name, "skipped", reason="too long for the context, or for a quarter of a KV cache")
        tries: list[judge.Difference] = []
        while not tries or (verdict := judge.verdict(tries, self.report.tolerance)) is None:
            try:
                alone = self._decode.alone(case, len(tries))
            except ServeError as error:
                if error.kind is not Kind.INVALID_REQUEST or error.param == "decode_worker_id":
                    raise
                return Result(case.name, "skipped", reason=error.message)
            if case.tier:
                together = self._decode.from_tier(case, len(tries), self._prefill_id)
            else:
                together = self._decode.ask(case, len(tries), self._prefill_id, self._encoders.get(case.encoder, ""))
            if case.tier and not together.summary.usage.cached_tokens:
                return Result(case.name, "failed", reason="the tier gave nothing back; prefill's log may say why")
            if case.encoder and not together.summary.legs[0].media_encoded:
                return Result(case.name, "failed", reason="prefill did the work itself; its log or status says why")
            self._note(together)
            tries.append(judge.compare(together.choices, alone.choices))
        largest = max(each.logprob for each in tries)
        result = Result(case.name, verdict, largest if math.isfinite(largest) else None)
        if verdict != "wrong":
            return result
        sampler = largest <= self.report.tolerance
        return replace(
            result, reason="the tokens differ every time" if sampler else f"logprobs differ by {largest:.3g}"
        )

    def _note(self, answer: Answer) -> None:
        for leg in answer.summary.legs:
            if leg.failure:
                kind = pb.ErrorKind.Name(leg.failure).removeprefix("ERROR_KIND_").lower()
                self._warn(f"a request had to be resumed, for {kind}")
            if leg.role == pb.ROLE_DECODE and (leg.had_media or leg.media_processed):
                self._warn("decode needed the picture itself; the workers' logs say why")

    def _warn(self, text: str) -> None:
        if text not in self.report.warnings:
            self.report.warnings.append(text)

    def _time_transfer(self) -> None:
        for tokens in _TRANSFER_TOKENS:
            case = Case(min(self._longest, tokens))
            compute = min(_wait(self._decode.alone(case, number)) for number in range(_TRANSFER_TRIES))
            if compute > _LONG_ENOUGH_SECONDS:
                break
        runs = [self._decode.ask(case, number, self._prefill_id) for number in range(_TRANSFER_TRIES)]
        load, size = min(map(_wait, runs)), max(leg.kv_bytes for leg in runs[0].summary.legs)
        self.report.transfer = transfer = TransferTiming(case.tokens, size, load, compute)
        if not transfer.pays:
            self._warn(
                f"the KV of {case.tokens:,} tokens takes {load * 1000:.0f} ms to load, and decode computes it in "
                f"{compute * 1000:.0f} ms: this link is too slow for disaggregation to pay"
            )
            self.report.link_causes = self._causes
        elif self._causes and causes.on_gpus(self._info) and transfer.bytes_per_second < _FAST_BYTES_PER_SECOND:
            self._warn("this link is slower than RDMA or CUDA IPC would be")
            self.report.link_causes = self._causes


def check_pairs(
    client: Client, members: Sequence[router_pb2.Member], show: Callable[[str], None]
) -> Iterator[PairReport]:
    """Checks each pair of workers in turn, and calls `show` with the name of each case as it starts."""
    # A name may lead to one worker by several addresses.
    serving = {member.info.worker_id: member for member in members if member.partners}
    for decode in (member for member in serving.values() if member.role == pb.ROLE_DECODE):
        asker = _Decode(client, decode.info)
        for prefill_id in decode.partners:
            encoders = {
                member.address: name
                for name, member in serving.items()
                if member.role == pb.ROLE_ENCODE and prefill_id in member.partners
            }
            yield _Pair(serving[prefill_id], decode, asker, encoders).run(show)
