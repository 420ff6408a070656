"""Command lines and YAML files that were written for `vllm serve`."""

import pytest

from pdserve.cli import launch_line, main
from pdserve.cli.servers import router
from pdserve.cli.up import flag_sharing
from pdserve_engine.errors import SetupError
from pdserve_engine.vllm.startup import flags
from tests.support import certificates

FILE = """# From another server
model: stored
port: 9001
served-model-name: [a, b]
tensor_parallel_size: 2
enable-prefix-caching: false
disable-log-stats: false
trust-remote-code: true
quantization:
limit-mm-per-prompt: {image: 3}
chat-template: "{{ 'é' }}"
allowed-media-domains:
  - media.test
shutdown-timeout: 5
"""


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (file := tmp_path / "serve.yaml").write_bytes(text.encode(encoding))
        return str(file)

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_is_read_as_editors_save_it(config, encoding):
    args = main.parse(["decode", "--config", config(FILE.replace("\n", "\r\n"), encoding)])
    assert (args.model, args.port, args.allowed_media_domains, args.grace) == ("stored", 9001, ["media.test"], 5)
    assert "--chat-template={{ 'é' }}" in args.engine_flags


def test_the_engine_gets_from_a_file_what_vllm_reads_in_it(config):
    file = config("\n".join(line for line in FILE.splitlines()[3:11] if line != "quantization:"))
    ours = flags.read(main.parse(["decode", "m", f"--config={file}"]).engine_flags)
    assert vars(ours.args) == vars(flags.read(["--config", file]).args) and not ours.unknown


def test_the_command_line_beats_the_file(config):
    args = main.parse(["decode", "--config", config(FILE), "typed", "--port=1", "--allowed_media_domains", "x", "y"])
    assert (args.model, args.port, args.allowed_media_domains) == ("typed", 1, ["x", "y"])
    assert router.credentials(main.parse(["router", "--config", config("api-key: a"), "--api-key", "b"]))[1] == ["b"]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("", "has to hold settings"),
        ("port:8000", "has to hold settings"),
        ("port: 1\napi-key: 'SECRET", "line 2.* not valid YAML"),
        ("api-key SECRET: 1", "'api-key' is not the name of a flag"),
        ("api-key:", "not empty"),
        ("api-key: []", "not empty"),
        ("api-key: false", "not empty"),
        *(
            (f"api_key: [SECRET, {number}]", "put quotes around")
            for number in ("0123", "0x1F", "1_000", "12:30", "1.50")
        ),
    ],
)
def test_a_bad_file_is_refused_without_showing_a_key(config, text, advice):
    with pytest.raises(SetupError, match=advice) as caught:
        router.credentials(main.parse(["router", "--config", config(text)]))
    assert "SECRET" not in str(caught.value)


def test_two_models_are_refused():
    with pytest.raises(SetupError, match="not a and b"):
        main.parse(["up", "a", "--model=b"])


def test_vllms_tls_flags_keep_their_meaning(tmp_path, capsys):
    files = certificates.issue(tmp_path / "tls")
    line = ["router", f"--ssl-certfile={files.cert}", f"--ssl-keyfile={files.key}", f"--ssl-ca-certs={files.ca}"]
    assert router.credentials(main.parse(line))[0].ca is None
    assert "checks no caller" in capsys.readouterr().err
    assert router.credentials(main.parse([*line, "--ssl-cert-reqs=2"]))[0].ca == str(files.ca)
    with pytest.raises(SetupError, match="--ssl-cert-reqs is not supported"):
        router.credentials(main.parse([*line, "--ssl-cert-reqs=1"]))


def test_a_hub_token_reaches_a_worker_off_its_command_line():
    line = flag_sharing.command_line(launch_line.settings(["--hf_token", "SECRET", "-tp", "2"]))
    assert "SECRET" not in str(line)
    assert main.parse(["decode", "m", *line]).engine_flags == ["--hf-token", "SECRET", "-tp", "2"]


def test_up_takes_every_flag_of_the_router_or_says_why_not():
    for flag in main.command_parser("router").flags:
        shares = flag_sharing.share_out([flag])
        assert [each.flag for each in shares.router] == [flag] or flag in shares.refusals[0]


def test_a_routers_file_takes_lists_where_its_flags_take_several_values(config):
    file = config(
        "prefill: [p1:1, p2:2]\ndecode:\n  - d:3\nmax_queued: 5\ndecode-fallback: true\ndisable-access-log: false\n"
        "allowed-origins: [https://a.test, https://b.test]\nallowed-methods: '[\"GET\"]'\n"
        "disable-access-log-for-endpoints: [/version, /v1/models]\n"
    )
    args = main.parse(["router", "--config", file, "--decode=d:4", "--decode", "d:5"])
    assert (args.prefill, args.decode, args.max_queued) == (["p1:1", "p2:2"], ["d:4", "d:5"], 5)
    assert (args.allowed_origins, args.allowed_methods) == (["https://a.test", "https://b.test"], ["GET"])
    assert args.decode_fallback and not args.disable_access_log
    assert args.disable_access_log_for_endpoints == ["/version", "/v1/models"]


@pytest.mark.parametrize("lines", ["api-keys: SECRET", "api-keys: [SECRET, SECRET]"])
def test_a_misspelt_flag_is_named_without_its_value(config, lines):
    with pytest.raises(SetupError, match=r"unrecognized arguments: --api-keys \(") as caught:
        main.parse(["router", "--config", config(lines)])
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ("decode: a:1\ndecode: b:2", "decode is there twice"),
        ("decode: a:1\napi_key_file:", "api_key_file has no value"),
        ("decode: a:1\ntls-client-ca: ''", "--tls-client-ca: give a file"),
        ("decode: a:1\nconfig: keys.yaml", "cannot name another file"),
    ],
)
def test_a_routers_file_loses_no_worker_and_no_guard_in_silence(config, lines, problem):
    with pytest.raises(SetupError, match=problem):
        main.parse(["router", "--config", config(lines)])


def test_a_role_that_overrides_a_merged_one_is_not_there_twice(config):
    assert main.parse(["router", "--config", config("<<: {decode: 'a:1'}\ndecode: b:2")]).decode == ["b:2"]
