"""python -m deltafold.generate, on a saved folder laid out like a real checkpoint."""

import re

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from deltafold.generate import _report, main
from small_models import VOCABULARY, small_multimodal_model

PROMPT = " ".join(f"w{index % VOCABULARY}" for index in range(2, 110))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "w7 {{ messages[0].content }} w8"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(path)
    small_multimodal_model("qwen3_5").save_pretrained(path)
    return str(path)


def test_stock_patched_and_drafted_text_agree(device, folder, capsys):
    def run(*options):
        main([folder, PROMPT, "--device", device, "--max-new-tokens", "12", *options])
        return capsys.readouterr()

    stock, patched, drafted = run("--stock"), run(), run("--draft", "4")
    assert len(stock.out.split()) == 12
    assert patched.out == drafted.out == stock.out
    assert re.search(r"prompt: 110 tokens, [\d.]+ tokens/s\noutput: 12 tokens", patched.err)
    assert re.search(r"drafts: \d+ of [1-9]\d+ tokens accepted", drafted.err)
    assert "prompt: 108 tokens" in run("--raw").err


def test_the_report_counts_drafts():
    # Three rounds of 4 drafted tokens, of which 2, 0 and 4 were accepted.
    report = _report([(0.0, 10), (1.0, 3), (2.0, 1), (3.0, 5)], 14 + 5 + 5, drafting=True)
    assert report.splitlines() == [
        "prompt: 10 tokens, 10.0 tokens/s",
        "output: 9 tokens, 3.0 tokens/s",
        "drafts: 6 of 12 tokens accepted (50%)",
    ]


def test_bad_input_gives_a_message(folder, tmp_path, capsys):
    for arguments, message in [
        ([str(tmp_path / "missing"), "w2"], "missing"),
        ([folder, "", "--raw"], "no tokens"),
        ([folder, "w2", "--draft", "-1"], "--draft"),
    ]:
        with pytest.raises(SystemExit, match=r"[12]"):
            main(arguments)
        assert message in capsys.readouterr().err
