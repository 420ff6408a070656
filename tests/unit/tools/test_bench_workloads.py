import base64
import io
import itertools
import json
import random
import sys

import av
import pytest
from PIL import Image

from pdserve.tools.bench.targets.grpc_target import GrpcTarget
from pdserve.tools.bench.targets.typed import to_request
from pdserve.tools.bench.workloads import dataset
from pdserve.tools.bench.workloads.synthetic import Synthetic
from pdserve.transport import net
from pdserve_engine.errors import SetupError
from pdserve_proto.v1 import inference_pb2 as pb
from tests.support.paths import DATA

SAMPLE = DATA / "bench/requests.jsonl"


def take(workload, count, api="chat", seed=0):
    return list(itertools.islice(workload.prompts(api, random.Random(seed)), count))


def content(url):
    return base64.b64decode(url["url"].partition(",")[2])


def test_prefixes_take_turns_and_the_rest_never_repeats():
    workload = Synthetic(input_tokens=10, prefix_tokens=20, prefixes=2)
    prompts = [body["prompt"].split() for body in take(workload, 6, "completions")]
    assert {len(words) for words in prompts} == {30}
    assert prompts[0][:20] == prompts[2][:20] == prompts[4][:20] != prompts[1][:20] == prompts[3][:20]
    assert len({tuple(words[20:]) for words in prompts}) == 6


def test_a_seed_repeats_the_prompts():
    workload = Synthetic(images=1, image_size=(32, 32))
    assert take(workload, 2, seed=1) == take(workload, 2, seed=1) != take(workload, 2, seed=2)


def test_media_is_new_each_time_of_the_size_asked_for_and_after_the_prefix():
    workload = Synthetic(prefix_tokens=4, images=2, image_size=(64, 48), videos=1, video_size=(48, 32), video_frames=5)
    first, second = (body["messages"][0]["content"] for body in take(workload, 2))
    assert [part["type"] for part in first] == ["text", "image_url", "image_url", "video_url", "text"]
    pictures = {content(part["image_url"]) for part in first[1:3] + second[1:3]}
    assert [Image.open(io.BytesIO(picture)).size for picture in pictures] == [(64, 48)] * 4
    with av.open(io.BytesIO(content(first[3]["video_url"]))) as video:
        assert [(frame.width, frame.height) for frame in video.decode()] == [(48, 32)] * 5
    assert first[3] != second[3]


def test_grpc_carries_inline_media_as_bytes():
    (body,) = take(Synthetic(images=1, image_size=(16, 16)), 1)
    picture, text = to_request(body).chat.messages[0].parts
    assert picture.image.data == content(body["messages"][0]["content"][0]["image_url"])
    assert text.WhichOneof("content") == "text"


async def test_a_grpc_turn_is_the_request_that_its_whole_history_would_make():
    workload, options = Synthetic(images=1, image_size=(16, 16), turns=2, media_turns=2), {"max_tokens": 3, "seed": 1}
    (body,) = take(workload, 1)
    more = [{"role": "assistant", "content": "héllo"}, *workload.questions(random.Random(1))]
    target = GrpcTarget(f"127.0.0.1:{net.free_port()}")
    payload = target.extended(target.encode(body | options), [target.encode_message(each) for each in more])
    await target.close()
    assert pb.GenerateRequest.FromString(payload) == to_request({"messages": body["messages"] + more} | options)


@pytest.mark.parametrize(("module", "media"), [("PIL", "images"), ("av", "videos")])
def test_a_missing_extra_is_named(monkeypatch, module, media):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SetupError, match=rf"--{media} needs {module}: .*\[bench\]"):
        Synthetic(**{media: 1})


def test_a_dataset_takes_prompts_messages_and_batch_lines():
    bodies = take(dataset.read(SAMPLE, "chat"), 4)
    assert bodies[0] == bodies[3] == {"messages": [{"role": "user", "content": "Où est la gare ?"}], "max_tokens": 3}
    assert bodies[1]["temperature"] == 0.5
    assert bodies[2] == {"messages": [{"role": "user", "content": "Count to 1000."}], "max_completion_tokens": 5}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").strip().encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(keepends=True)),
        lambda text: "\n".join(json.dumps(json.loads(line), indent=2) for line in text.splitlines()).encode(),
        lambda text: text.replace('"max_tokens": 3', '"max_tokens": 3.0, "messages": null').encode(),
    ],
)
def test_a_dataset_reads_the_same_however_it_was_saved(tmp_path, save):
    (path := tmp_path / "saved.jsonl").write_bytes(save(SAMPLE.read_text(encoding="utf-8")))
    assert json.dumps(dataset.read(path, "chat").bodies) == json.dumps(dataset.read(SAMPLE, "chat").bodies)


@pytest.mark.parametrize(
    ("second_line", "api", "message"),
    [
        (b'{"prompt": "a"', "chat", "not JSON"),
        (b'{"prompt": "a", "top_p": NaN}', "chat", "NaN"),
        (b'{"prompt": "caf\xe9"}', "chat", "UTF-8"),
        (b'{"prompt": "\\ud83d"}', "chat", "surrogate"),
        (b'[{"prompt": "a"}]', "chat", "no array"),
        (b'{"text": "a"}', "chat", 'this line has ["text"]'),
        (b'{"prompt": ["a", "b"]}', "completions", "text or a list of token ids"),
        (b'{"prompt": [1, 2]}', "chat", "--api completions"),
        (b'{"messages": [{"role": "user"}]}', "completions", "--api chat"),
        (b'{"messages": ["a"]}', "chat", '"role"'),
        (b'{"prompt": "a", "n": 2}', "chat", "n must be 1"),
        (b'{"prompt": "a", "max_tokens": 1.5}', "chat", "max_tokens must be a whole number"),
    ],
)
def test_a_bad_line_is_named(tmp_path, second_line, api, message):
    (path := tmp_path / "bad.jsonl").write_bytes(b'{"prompt": "fine"}\n' + second_line + b"\n")
    with pytest.raises(SetupError, match="line 2: ") as raised:
        dataset.read(path, api)
    assert message in str(raised.value)


def test_an_empty_dataset_is_refused(tmp_path):
    (path := tmp_path / "empty.jsonl").write_text("\n")
    with pytest.raises(SetupError, match="is empty"):
        dataset.read(path, "chat")
