"""Word boundaries with real tokenizers, seen through which positions are always selected together."""

import itertools

import pytest
from helpers import hub_tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_pcgmlm import PCGMLMCollator

BERT, MBERT = "google-bert/bert-base-uncased", "google-bert/bert-base-multilingual-cased"
ROBERTA, XLMR = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"


def units(tok, *texts):
    ids = tok(*texts)["input_ids"]
    selected = PCGMLMCollator(tok, whole_word_mask=True, mlm_probability=0.5, seed=0)([ids] * 64)["labels"].T != -100
    groups = itertools.groupby(zip(selected.tolist(), ids, strict=True), lambda pair: pair[0])
    return [tok.decode([i for _, i in group]).strip() for flags, group in groups if any(flags)]


@pytest.mark.hub
@pytest.mark.parametrize("name", [BERT, MBERT, ROBERTA, XLMR])
def test_punctuation_and_sentence_pairs_end_words(name):
    tok = hub_tokenizer(name)
    assert [unit.lower() for unit in units(tok, "Well, fine.")] == ["well", ",", "fine", "."]
    assert units(tok, "a glockenspiel", "zymurgy (xylophonist)") == [
        "a",
        "glockenspiel",
        "zymurgy",
        "(",
        "xylophonist",
        ")",
    ]


@pytest.mark.hub
def test_byte_level_words_end_at_a_line_break_and_keep_characters_whole():
    tok = hub_tokenizer(ROBERTA)
    assert units(tok, "glockenspiel\nrings") == ["glockenspiel", "", "rings"]
    assert units(tok, "翻譯") == ["翻", "譯"]
    assert units(tok, "naïveté привет мир 🙂🚀 a—b") == ["naïveté", "привет", "мир", "🙂", "🚀", "a", "—", "b"]


@pytest.mark.hub
@pytest.mark.parametrize("name", [MBERT, XLMR])
def test_a_chinese_sentence_is_not_one_word(name):
    found = units(hub_tokenizer(name), "今天天气很好")
    assert len(found) >= 3 and "".join(found) == "今天天气很好"


def wrapped(model):
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, mask_token="<m>", pad_token="<p>")


@pytest.mark.filterwarnings("ignore:.*special")
def test_other_kinds_of_tokenizer():
    assert units(wrapped(models.WordLevel({"a": 0, "b": 1}, "a")), "a b") == ["a", "b"]
    suffixed = wrapped(models.BPE({"a": 0, "b</w>": 1}, [], end_of_word_suffix="</w>"))
    assert len(units(suffixed, "aab ab b")) == 3
    with pytest.raises(ValueError, match="word_ids"):
        units(wrapped(models.BPE({"a": 0, "b": 1}, [])), "ab a")
