"""The tool parsers that the shared engines do not have, on real engines."""

import pytest
import transformers

from scripts import models
from tests.support.engines import families
from tests.support.engines.families import Family
from tests.support.rendering import misread


@pytest.mark.parametrize("parser", ["llama3_json", "pythonic"])
def test_an_answer_arrives_as_the_whole_text_reads(tmp_path, parser):
    tokenizer = transformers.AutoTokenizer.from_pretrained(*models.built("llama"))
    tokenizer.add_tokens(["<|python_tag|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    flags = ("--enable-auto-tool-choice", f"--tool-call-parser={parser}", f"--tokenizer={tmp_path / 'tokenizer'}")
    with families.started(Family("llama", flags), tmp_path) as stack:
        for name, text, calls in misread.MISREAD:
            if name == parser:
                misread.check_on_real_engines(stack, text, calls)
