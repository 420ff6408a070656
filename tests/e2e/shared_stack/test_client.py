"""The Python client's tools and schemas, and `pdserve batch`, on real engines."""

import base64
import json
import subprocess

from pdserve.cli.up.children import PDSERVE
from pdserve.client import Client, Conversation, chat
from scripts import samples

COLOUR = {"enum": ["red", "blue"]}
SCHEMA = {"type": "object", "properties": {"colour": COLOUR}, "required": ["colour"], "additionalProperties": False}
ANSWERS = [{"colour": "red"}, {"colour": "blue"}]
GREEDY = {"temperature": 0, "max_tokens": 200}


def test_a_conversation_calls_a_tool_and_reads_its_result(stack):
    # A random model calls a tool only if it is made to.
    forced = '<tool_call>{"name": "paint", "arguments": {"colour": "red"}}</tool_call>'
    with Client(stack.router.address) as client:
        talk = Conversation(client, model="tiny", tools=[{"name": "paint", "parameters": SCHEMA}], **GREEDY)
        (call,) = talk.ask("Paint it", images=samples.circle("red"), choices=[forced]).tool_calls
        assert (call.name, json.loads(call.arguments)) == ("paint", ANSWERS[0])
        answer = talk.ask(tool_results={call.id: {"litres": 42}}, json_schema={"enum": ANSWERS})
        assert json.loads(answer.text) in ANSWERS
        prompt = client.detokenize(answer.prompt.token_ids)
        assert '"colour": "red"' in prompt and '{"litres": 42}' in prompt
        assert client.complete(chat("A number?", regex="[0-9]{3}", **GREEDY)).text.isdecimal()


def test_a_batch_holds_answers_to_their_schema_and_fails_only_the_corrupt_picture(stack, tmp_path):
    def line(name, picture):
        url = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What colour?"}]
        wanted = {"type": "json_schema", "json_schema": {"name": "colour", "schema": {"enum": ANSWERS}}}
        body = {"messages": [{"role": "user", "content": content}], "response_format": wanted, **GREEDY}
        return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body})

    pictures = {"red": samples.circle("red"), "corrupt": samples.circle("red")[:60], "blue": samples.circle("blue")}
    (tmp_path / "in").write_text("\n".join(line(*each) for each in pictures.items()))
    command = [*PDSERVE, "batch", "-i", "in", "-o", "out", f"--url={stack.router.url}"]
    assert subprocess.run(command, cwd=tmp_path, timeout=300).returncode == 1
    red, corrupt, blue = (json.loads(each)["response"] for each in (tmp_path / "out").read_text().splitlines())
    assert corrupt["status_code"] == 400
    assert all(json.loads(each["body"]["choices"][0]["message"]["content"]) in ANSWERS for each in (red, blue))
