"""`pdserve plan`, against sums that can be done by hand."""

import asyncio
import dataclasses
import json
import random

import pytest
from matplotlib.figure import Figure

from pdserve.cli import main
from pdserve.contract.speeds import Speeds
from pdserve.tools.bench.workloads.trace import Entry
from pdserve.tools.plan import capacity
from pdserve.tools.plan.caches import Tier
from pdserve.tools.plan.engine import Machine
from pdserve.tools.plan.simulate import FleetLayout, GoodputLimits, predict, serve
from pdserve.tools.plan.workload import PlannedRequest, Workload
from pdserve_engine.errors import SetupError
from tests.support.cluster import text

MACHINE = Machine(Speeds(0, 1e-4, 0.2, 0.01, 0.001, 0.01, 0), step_tokens=0)
LIMITS = GoodputLimits(2000, 250)
STATED = "--prompt-token-ms=0.1 --step-ms=10 --step-sequence-ms=1"


def mix(count, *kinds):
    return [PlannedRequest.unique(number, *kinds[number % len(kinds)]) for number in range(count)]


def rate(layout, *kinds):
    return predict(Workload(mix(160, *kinds), callers=16), layout, MACHINE, LIMITS).requests_per_second


def plan(tmp_path, line):
    args = main.parse(["plan", *line.split(), f"--json={tmp_path}/plan.json"])
    assert args.run(args) == 0
    return json.loads((tmp_path / "plan.json").read_text())


def test_one_request_takes_its_prompt_its_media_and_its_steps():
    (answer,) = serve(Workload(mix(1, (1000, 11, 1)), [0]), FleetLayout(1, 1, "split"), MACHINE, 1)
    times = (answer.first_at - answer.sent, answer.last_at - answer.sent)
    # Each message between the router and a worker adds half a millisecond.
    assert answer.tokens == 11 and times == pytest.approx((0.3 + 2 * 0.0005, 0.3 + 10 * 0.011 + 4 * 0.0005), abs=1e-5)


@pytest.mark.parametrize(("encoders", "seconds"), [(0, 0.1 + 4 * 0.2), (1, 0.1 + 4 * 0.2), (4, 0.1 + 0.2)])
def test_encoders_take_a_requests_items_side_by_side(encoders, seconds):
    (answer,) = serve(Workload(mix(1, (1000, 2, 4)), [0]), FleetLayout(1, 1, "split", encoders), MACHINE, 1)
    assert answer.first_at - answer.sent == pytest.approx(seconds, abs=0.005)


@pytest.mark.parametrize(
    ("tiers", "token_seconds"),
    [((), 1e-4), ((Tier("ram", 10**6, 1e-5),), 1e-5), ((Tier("ram", 5120, 1e-5), Tier("disk", 10**6, 3e-5)), 3e-5)],
)
def test_a_prompt_that_has_left_the_cache_costs_its_load_from_the_fastest_tier_that_has_it(tiers, token_seconds):
    entries = [Entry(2000 * n, 5121, 2, [100 * (n % 8) + block for block in range(11)]) for n in range(16)]
    machine = dataclasses.replace(MACHINE, kv_tokens=6000, tiers=tiers)
    answers = serve(Workload.replaying(entries, 1), FleetLayout(3, 1, "split"), machine, 1)
    waits = [answer.first_at - answer.sent for answer in answers[8:]]
    last_token = MACHINE.speeds.step(0) * bool(tiers)
    assert max(waits) == pytest.approx(5120 * token_seconds + last_token, abs=0.005)


def test_the_flags_of_tiers_and_encoders_reach_the_plan_or_are_refused(tmp_path):
    line = f"{STATED} --prompt-tokens=600 --output-tokens=2 --callers=2 --workers=3 --step-tokens=0"
    found = plan(
        tmp_path, f"{line} --media=1 --media-ms=50 --encoders=1 --disk-tokens=9 --disk-token-ms=1 --shared-disk"
    )
    assert [(each["encoders"], each["decode"]) for each in found["layouts"]] == [(0, 3), (1, 1), (1, 1)]
    assert found["worker"]["tiers"] == [{"name": "disk", "tokens": 9, "token_seconds": 0.001, "shared": True}]
    for flag, error in (("--encoders=1", "--media"), ("--encoders=2", "fewer than 2"), ("--ram-tokens=9", "not known")):
        with pytest.raises(SetupError, match=error):
            plan(tmp_path, f"{line} {flag}")


@pytest.mark.parametrize(
    ("kind", "split", "plain"),
    [((4000, 1, 0), 1 / 0.4, 2 / 0.4), ((10, 400, 0), 16 / (400 * 0.026), 16 / (400 * 0.018))],
    ids=["prompts", "answers"],
)
def test_where_one_role_is_the_queue_auto_does_as_well_as_plain_servers(kind, split, plain):
    assert rate(FleetLayout(1, 1, "split"), kind) == pytest.approx(split, rel=0.05)
    assert rate(FleetLayout(0, 2, "plain"), kind) == pytest.approx(plain, rel=0.05)
    assert rate(FleetLayout(1, 1, "auto"), kind) >= 0.95 * plain


def test_long_prompts_hold_up_the_streams_of_plain_servers_and_not_those_of_auto():
    workload = Workload.at_rate(mix(300, (5000, 20, 0), (20, 200, 0)), 2)
    plain, auto = (
        predict(workload, each, MACHINE, LIMITS) for each in (FleetLayout(0, 2, "plain"), FleetLayout(1, 1, "auto"))
    )
    assert plain.longest_gap_ms.p90 > 500 and auto.longest_gap_ms.p90 < 250


@pytest.mark.parametrize("routers", [1, 3])
@pytest.mark.parametrize(
    "layout", [FleetLayout(0, 4, "plain"), FleetLayout(2, 2, "split"), FleetLayout(3, 1, "auto")], ids=str
)
def test_every_request_gets_all_of_its_tokens_under_overload(layout, routers):
    rng = random.Random(1)
    kinds = [(rng.choice([1, 50, 9000]), rng.choice([1, 2, 300]), rng.choice([0, 0, 2])) for _ in range(200)]
    machine = Machine(MACHINE.speeds, kv_tokens=30_000, max_sequences=6, step_tokens=4096)
    answers = serve(Workload.at_rate(mix(200, *kinds), 20), layout, machine, 0.25, routers)
    assert [answer.tokens for answer in answers] == [kind[1] for kind in kinds]


def test_routers_share_bursts_of_conversations_nearly_as_well_as_one_router_does():
    rng, entries = random.Random(0), []
    for burst in range(60):
        for chat in rng.sample(range(40), 8):
            blocks = [chat * 1000 + block for block in range(8 + burst // 4)]
            fresh = [rng.getrandbits(40) for _ in range(rng.choice([1, 20]))]
            entries.append(Entry(burst * 1500, 512 * len(blocks + fresh), 2, blocks + fresh))
    workload = Workload.replaying(entries, 1)
    one, four = (predict(workload, FleetLayout(8, 2, "split"), MACHINE, LIMITS, routers) for routers in (1, 4))
    assert one.cached_share > 0.4
    assert four.first_token_ms.mean <= 1.2 * one.first_token_ms.mean


def test_the_same_plan_gives_the_same_figures():
    workload = Workload.replaying([Entry(n // 32 * 900, 4096, 9, [*range(n, n + 8)]) for n in range(0, 480, 4)], 1)
    first, *others = (predict(workload, FleetLayout(8, 2, "auto"), MACHINE, LIMITS, 4) for _ in range(3))
    assert others == [first] * 2


def test_the_sustained_load_is_just_under_what_the_workers_can_compute():
    """Answers that fit in ever larger batches must not hide an overload."""
    machine = Machine(Speeds(0, 1e-4, 0, 0.01, 0.001, 0.01, 0), max_sequences=10_000)
    for kind, most in (((4000, 1, 0), 1 / 0.4), ((10, 200, 0), 1 / (200 * 0.001))):
        workload = Workload.at_rate(mix(2, kind), 1)
        found = capacity.rate(workload, FleetLayout(1, 1, "split"), machine, GoodputLimits(20_000, 5000))
        assert 0.6 * most < found.sustained_requests_per_second < 1.05 * most


def test_plain_servers_get_the_step_size_that_suits_them():
    workload, layout = Workload.at_rate(mix(2, (5000, 20, 0), (20, 200, 0)), 1), FleetLayout(0, 2, "plain")
    tuned, whole = (capacity.rate(workload, layout, MACHINE, LIMITS, tune=tune) for tune in (True, False))
    assert 0 == whole.step_tokens < tuned.step_tokens <= 2048
    assert tuned.sustained_requests_per_second > 2 * whole.sustained_requests_per_second


@pytest.mark.slow
def test_plain_servers_sustain_no_less_under_a_looser_limit_on_gaps():
    machine = Machine(Speeds(0.002, 2.9e-5, 0, 0.0074, 1e-4, 0.018, 0.05))
    workload, layout = Workload.at_rate(mix(2, (8000, 32, 0), (400, 200, 0)), 1), FleetLayout(0, 4, "plain")
    tight, loose = (capacity.rate(workload, layout, machine, GoodputLimits(2000, gap)) for gap in (25, 250))
    assert loose.sustained_requests_per_second >= 0.95 * tight.sustained_requests_per_second


def test_it_tries_each_split_says_that_it_predicts_and_draws(tmp_path, capsys):
    line = f"--workers=3 {STATED} --prompt-tokens=5000,20 --output-tokens=20,200 --rate=2 --requests=50"
    found = plan(tmp_path, f"{line} --step-tokens=0 --plot={tmp_path}/plan.png")
    tried = [(each["prefill"], each["decode"], each["placement"]) for each in found["layouts"]]
    assert tried == [(0, 3, "plain"), *((n, 3 - n, name) for n in (1, 2) for name in ("split", "auto"))]
    assert found["recommended"]["placement"] != "plain"
    shown, progress = capsys.readouterr()
    assert f"Recommended: {found['recommended']['prefill']} prefill" in shown and "predictions" in shown
    assert "5/5  2P+1D auto" in progress
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_it_recommends_no_layout_that_only_just_keeps_up(tmp_path, capsys):
    line = f"--workers=2 {STATED} --prompt-tokens=4000 --output-tokens=1 --rate=4.6 --requests=20"
    found = plan(tmp_path, line)
    assert found["recommended"] is None and found["layouts"][0]["good_requests_per_second"] > 0
    assert "Try --workers 3" in capsys.readouterr().out


@pytest.mark.slow
def test_the_plot_shows_a_load_that_no_layout_sustains(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    line = f"--workers=2 {STATED} --prompt-tokens=4000 --output-tokens=1 --rate=50 --requests=20 --step-tokens=0"
    plan(tmp_path, f"{line} --plot={tmp_path}/plan.png")
    bottom, top = drawn[0].axes[0].get_ylim()
    assert bottom == 0 and top > 50


@pytest.mark.slow
def test_it_recommends_plain_servers_where_nothing_beats_them(tmp_path):
    found = plan(
        tmp_path,
        f"--workers=2 {STATED} --prompt-tokens=20 --output-tokens=100 --max-sequences=4 --callers=8 --requests=40",
    )
    assert found["recommended"]["placement"] == "plain"


def test_a_traces_shared_prefixes_are_cached_and_a_short_one_gets_a_warning(tmp_path, capsys):
    lines = [{"timestamp": 1000 * n, "input_length": 1536, "output_length": 2, "hash_ids": [0, 1, n]} for n in (2, 3)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    found = plan(tmp_path, f"--workers=3 {STATED} --trace={tmp_path}/t.jsonl --speed=2")
    assert [each["cached_share"] for each in found["layouts"]] == pytest.approx([1 / 3] * 5)
    assert "warning: a trace of under 300 requests" in capsys.readouterr().err


@pytest.mark.slow
async def test_it_takes_speeds_and_sizes_from_a_running_fleet(cluster, tmp_path):
    await cluster.start(step_ms=2, engine=["--prompt-token-ms=0.05", "--max-num-seqs=7"])
    line = f"--router={cluster.router.address} --workers=2 --prompt-tokens=9000 --output-tokens=9 --callers=2"
    with pytest.raises(SetupError, match="--prompt-token-ms, or first send the fleet traffic"):
        await asyncio.to_thread(plan, tmp_path, line)
    members = cluster.router.router.pool.connections
    while not (members[0].worker.status.speeds.prompt_token_seconds and members[1].worker.status.speeds.step_seconds):
        await cluster.client.complete(text(random.randbytes(1000).hex(), max_tokens=150, ignore_eos=True))
    worker = (await asyncio.to_thread(plan, tmp_path, f"{line} --handoff-ms=70"))["worker"]
    speeds = worker["speeds"]
    assert speeds["prompt_token_seconds"] >= 4.9e-5 and speeds["step_seconds"] >= 0.001
    assert (speeds["handoff_seconds"], worker["max_sequences"]) == (0.07, 7)


MIX = "--prompt-tokens=9 --output-tokens=9"


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (f"{MIX} --rate=1", "give --prompt-token-ms, or --router"),
        (f"{STATED} {MIX} --rate=1 --media=1", "give --media-ms"),
        (f"{STATED} {MIX}", "one of --callers and --rate"),
        (f"{STATED} {MIX} --rate=1 --speed=2", "--speed needs --trace"),
        (f"{STATED} {MIX} --trace=t", "--prompt-tokens has no effect with --trace"),
        (f"{STATED} {MIX} --rate=1 --prefill=4", "leaves none of 4 workers"),
        (f"{STATED} {MIX} --rate=1 --kv-tokens=16", "does not fit"),
        (f"{STATED} {MIX} --callers=8 --requests=9", "at least 24"),
        (f"{STATED} {MIX} --rate=1 --model=m", "need --router"),
        (f"{STATED} --prompt-tokens=1,2 --output-tokens=1,2,3 --rate=1", "equally many"),
    ],
)
def test_bad_flags_are_refused_by_name(tmp_path, line, problem):
    with pytest.raises(SetupError, match=problem):
        plan(tmp_path, f"--workers=4 {line}")


def test_a_chance_run_of_arrivals_is_not_taken_for_work_that_piles_up():
    """Three prefill workers compute at most 35.7 of these prompts a second. A try at 30 has such a run."""
    kinds = [PlannedRequest.unique(0, 4000, 300, 0), PlannedRequest.unique(1, 200, 300, 0)]
    machine = Machine(Speeds(0, 4e-5, 0, 0.010, 1e-4, 0.030, 0))
    rating = capacity.rate(Workload.at_rate(kinds, 30), FleetLayout(3, 5, "split"), machine, GoodputLimits(2000, 100))
    assert 30 < rating.sustained_requests_per_second < 35.7
