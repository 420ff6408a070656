import json
import shlex
import sys

import pytest

from pdserve.cli.main import parse
from pdserve_engine.errors import SetupError
from tests.support.paths import DATA

BENCH = DATA / "bench"
STORED = BENCH / "results-v1.json"


def bench(*argv):
    args = parse(["bench", *map(str, argv)])
    return args.run(args)


def edited(tmp_path, **changes):
    (path := tmp_path / "edited.json").write_text(json.dumps(json.loads(STORED.read_text()) | changes))
    return path


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--url localhost:8000", "starts with http"),
        ("--url http://127.0.0.1:1/v1/chat/completions", "base URL"),
        ("--url http://me:secret@127.0.0.1:1/v1", "no password"),
        ("--url http://127.0.0.1:1 --grpc 127.0.0.1:1", "--url has no effect with --grpc"),
        ("--tls", "https://"),
        ("--rate 1 --concurrency 1", "--concurrency has no effect with --rate"),
        ("--rate 1,0", "'0' is not a number"),
        ("--concurrency 8 --requests 4", "raise --requests"),
        ("--dataset BENCH/requests.jsonl --input-tokens 256", "--input-tokens has no effect with --dataset"),
        ("--dataset BENCH/missing.jsonl", "cannot read"),
        ("--trace t.jsonl --dataset BENCH/requests.jsonl", "--dataset has no effect with --trace"),
        ("--trace t.jsonl --concurrency 1", "--concurrency has no effect with --trace"),
        ("--trace t.jsonl --rate 1", "--rate has no effect with --trace"),
        ("--trace t.jsonl --output-tokens 8", "--output-tokens has no effect with --trace"),
        ("--trace t.jsonl --images 1", "--images has no effect with --trace"),
        ("--trace t.jsonl --speed 0", "'0' is not a number"),
        ("--trace t.jsonl --json t.jsonl", "would be overwritten"),
        ("--trace BENCH/requests.jsonl", "line 1: Object missing required field `timestamp`"),
        ("--speed 1", "--speed needs --trace"),
        ("--too-long cut", "--too-long needs --trace"),
        ("--context-tokens 4096", "--context-tokens needs --trace"),
        ("--image-size 8x8", "--image-size needs --images"),
        ("--images 1 --image-size 8", "WIDTHxHEIGHT"),
        ("--images 1 --api completions", "need --api chat"),
        ("--videos 1 --video-size 33x32", "even"),
        ("--prefixes 2", "--prefixes needs --prefix-tokens"),
        ("--turns 0", "'0' is not a"),
        ("--turns 2 --api completions", "conversations need --api chat"),
        ("--turns 2 --dataset BENCH/requests.jsonl", "--turns has no effect with --dataset"),
        ("--turns 2 --media-turns 2", "--media-turns needs --images or --videos"),
        ("--turns 2 --media-turns 3 --images 1", "needs --turns of at least 3"),
        ("--extra-body [1]", "JSON object"),
        ("""--extra-body '{"stream": false}'""", "stream is set by the run"),
        ("--max-failure-rate 5", "from 0 to 1"),
        ("--json BENCH/missing/results.json", "cannot write"),
        ("--dataset BENCH/requests.jsonl --json BENCH/../bench/requests.jsonl", "would be overwritten"),
        ("--plot results.txt", ".png"),
        ("--from-json BENCH/results-v1.json --rate 2", "--rate has no effect with --from-json"),
        ("--from-json BENCH/requests.jsonl", "cannot read results"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused_in_one_line(flags, message):
    with pytest.raises(SetupError) as raised:
        bench(*(word.replace("BENCH", str(BENCH)) for word in shlex.split(flags)))
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_plot_without_matplotlib_is_refused_before_any_load(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SetupError, match="--plot needs matplotlib"):
        bench("--plot", tmp_path / "plot.png")


def test_a_version_1_file_is_printed_and_written_again_unchanged(tmp_path, capsys):
    assert bench("--from-json", STORED, "--json", tmp_path / "again.json") == 0
    stored, printed = json.loads(STORED.read_text()), capsys.readouterr().out
    assert json.loads((tmp_path / "again.json").read_text()) == stored
    assert f"{stored['levels'][1]['output_tokens_per_second']:,.0f}" in printed


def test_fields_of_later_releases_are_skipped_but_a_later_version_is_refused(tmp_path):
    assert bench("--from-json", edited(tmp_path, added_later=1)) == 0
    with pytest.raises(SetupError, match="format 2, and this pdserve reads format 1"):
        bench("--from-json", edited(tmp_path, version=2))
    with pytest.raises(SetupError, match=r"\$\.levels"):
        bench("--from-json", edited(tmp_path, levels=[]))


def test_text_from_a_file_stays_text(tmp_path, capsys):
    name = "[/bold] :smile: $\\nosuchcommand$ <b> 日本"
    assert bench("--from-json", edited(tmp_path, model=f"{name}\x1b[2J"), "--plot", tmp_path / "plot.svg") == 0
    printed = capsys.readouterr().out
    assert name in printed
    assert "\x1b" not in printed
    assert "nosuchcommand$ &lt;b&gt;" in (tmp_path / "plot.svg").read_text(encoding="utf-8")
