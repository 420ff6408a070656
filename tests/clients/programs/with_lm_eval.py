import os

from common import MODEL, QUESTION, call, main

# isort: split
import datasets
import lm_eval

ROWS = [{"question": QUESTION, "answer": 0}, {"question": "What colour is a ripe tomato?", "answer": 1}]


def evaluate(backend, route, kind, metric, **settings):
    task = {
        "task": "colours",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)),
        "test_split": "test",
        "output_type": kind,
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{question}}",
        "metric_list": [{"metric": metric}],
        **settings,
    }
    # It would look for the tokenizer on the hub, under the served name.
    model = {"model": MODEL, "base_url": os.environ["OPENAI_BASE_URL"] + route, "tokenizer": os.environ["TOKENIZER"]}
    results = lm_eval.simple_evaluate(backend, model, [task], apply_chat_template="chat" in backend)
    return [sample["filtered_resps"] for sample in results["samples"]["colours"]]


@call
def multiple_choice():
    choices = {"doc_to_choice": ["blue", "red"], "doc_to_target": "answer"}
    scores = evaluate("local-completions", "/completions", "multiple_choice", "acc", **choices)
    return [[round(logprob, 1) for logprob, _ in row] for row in scores]


@call
def generation():
    return evaluate("local-completions", "/completions", "generate_until", "exact_match")


@call
def chat_generation():
    return evaluate("local-chat-completions", "/chat/completions", "generate_until", "exact_match")


main()
