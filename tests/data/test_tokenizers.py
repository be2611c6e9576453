import json
import random
import unicodedata
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import transformers
from helpers import run_python, shared_data
from hypothesis import given
from hypothesis import strategies as st

import hf_pcgmlm as pcg
from hf_pcgmlm.data.corpus.passages import BuiltinPart
from hf_pcgmlm.data.tokenizing.encoder import TextEncoder
from hf_pcgmlm.data.tokenizing.kinds import TokenizerSpec, suitable_kind, train_tokenizer
from hf_pcgmlm.data.tokenizing.vocabulary import Vocabulary
from hf_pcgmlm.options.pretraining import TOKENIZER_TYPES
from hf_pcgmlm.readers.documents import ReadCounts, read_documents

ALIKE = [["कुल", "कल", "कूल"], ["パン", "ハン"], ["má", "mã", "ma"], ["schön", "schon"], ["ป่า", "ปา"]]
MARKED = [" ".join(word for group in ALIKE for word in group)] * 5
THAI = "ฉันชอบกินข้าวผัดกับไข่ดาวทุกวัน"


def sequences(letters, count=60):
    rng = random.Random(0)
    return ["".join(rng.choices(letters, k=rng.randint(80, 300))) for _ in range(count)]


DNA, PROTEINS = sequences("ACGT"), sequences("ACDEFGHIKLMNPQRSTVWY")


@cache
def english():
    return list(read_documents([BuiltinPart()], None, ReadCounts()))[:300]


@cache
def trained(kind):
    return train_tokenizer([*english(), *MARKED, THAI], TokenizerSpec(700, kind, lower_case=False))


def written(lines, name="a.txt"):
    Path(name).write_text("\n".join(lines), encoding="utf-8")
    return name


@pytest.mark.slow
@pytest.mark.parametrize("kind", TOKENIZER_TYPES)
def test_each_kind_trains_opens_in_plain_transformers_and_keeps_words_with_other_marks_apart(cli, kind):
    flags = ["--train_file", written([*english(), *MARKED]), "--tokenizer_type", kind, "--vocab_size", 600]
    flags += ["--model_type", "bert"]
    result = cli.json("train", *flags, "--max_steps", 1, "--whole_word_mask", "--validation_split_percentage", 0)
    tok = transformers.AutoTokenizer.from_pretrained("ckpt")
    assert result["lost_share"] == 0 and len(tok) == result["vocab_size"] <= 600
    assert all(len({tuple(ids) for ids in tok(group)["input_ids"]}) == len(group) for group in ALIKE)
    texts = english()[:20]
    assert tok(texts, add_special_tokens=False)["input_ids"] == TextEncoder(tok).encode(texts)
    pair = tok("a", "b")
    assert (pair["input_ids"][0], pair["input_ids"][-1], pair["token_type_ids"][-1]) == (2, 3, 1)
    assert len(cli.json("fill", "ckpt", "the [MASK] of")["masks"]) == 1
    assert tok.get_vocab() == transformers.PreTrainedTokenizerFast.from_pretrained("ckpt").get_vocab()


def test_marks_go_only_when_asked_and_a_text_without_any_keeps_its_ids(cli):
    cli.text("train", "--train_file", written(["má mã mà"] * 9), "--strip_accents", "--max_steps", 1)
    assert len({tuple(ids) for ids in transformers.AutoTokenizer.from_pretrained("ckpt")(ALIKE[2])["input_ids"]}) == 1
    plain = [text for text in english() if text.isascii()]
    kept, stripped = (train_tokenizer(plain, TokenizerSpec(500, strip_accents=strip)) for strip in (False, True))
    assert kept(plain)["input_ids"] == stripped(plain)["input_ids"]


@pytest.mark.slow
def test_each_kind_comes_out_the_same_in_another_process():
    script = f"""
import sys
sys.path[:0] = {[str(Path(__file__).parent), str(Path(__file__).parents[1])]!r}
import json, test_tokenizers as t
print(json.dumps([t.trained(kind).backend_tokenizer.to_str() for kind in t.TOKENIZER_TYPES]))"""
    assert json.loads(run_python("-c", script)) == [
        trained(kind).backend_tokenizer.to_str() for kind in TOKENIZER_TYPES
    ]


@given(st.one_of(st.text(), st.text(" \t\n[]MASKé\u0301.'\u200d")))
def test_with_bpe_any_text_decodes_back_to_itself_in_nfc(text):
    tok = trained("bpe")
    decoded = tok.decode(TextEncoder(tok).encode([text])[0])
    assert decoded == tok.backend_tokenizer.normalizer.normalize_str(text)
    assert unicodedata.normalize("NFD", decoded) == unicodedata.normalize("NFD", text)


def units(tok, text):
    ids = TextEncoder(tok).encode([text])[0]
    numbers = (~Vocabulary(tok).continues_word(np.array([ids]))[0]).cumsum()
    pieces = (tok.decode([i for _, i in group]) for _, group in groupby(zip(numbers, ids, strict=True), lambda x: x[0]))
    return [piece.strip() for piece in pieces]


@pytest.mark.parametrize("kind", TOKENIZER_TYPES[:4])
def test_a_word_is_one_unit_and_a_sentence_without_spaces_is_many(kind):
    assert units(trained(kind), "unheardof schön कूल") == ["unheardof", "schön", "कूल"]
    assert len(units(trained(kind), THAI[::-1].lstrip("ั"))) > 8


@pytest.mark.parametrize(("kind", "texts"), [("kmer", DNA), ("char", PROTEINS), ("bpe", PROTEINS), ("unigram", DNA)])
def test_a_sequence_loses_nothing_and_is_not_one_word(kind, texts):
    tok = train_tokenizer(texts, TokenizerSpec(300, kind, lower_case=False))
    rows = tok(texts)["input_ids"]
    assert tok.batch_decode(rows, skip_special_tokens=True) == texts
    for recipe in ("whole_word_mask", "span_mask"):
        selected = (pcg.PCGMLMCollator(tok, seed=0, **{recipe: True})(rows)["labels"] != -100).sum(1).numpy()
        assert (selected / list(map(len, rows))).max() < 0.4 and 0.1 < selected.sum() / sum(map(len, rows)) < 0.2


def test_kmers_do_not_overlap_and_an_unseen_one_falls_apart():
    tok = train_tokenizer([*DNA, "N"], TokenizerSpec(300, "kmer", lower_case=False, kmer_size=3))
    assert tok.tokenize("ACGTTANNNCGT") == ["ACG", "TTA", "N", "N", "N", "CGT"]


def test_a_budget_picks_the_kind_that_suits_the_text():
    found = [suitable_kind(texts, 4000) for texts in (english(), DNA, PROTEINS, [THAI * 5 + " " + THAI])]
    assert found == ["wordpiece", "kmer", "char", "bpe"]


def test_lost_characters_are_counted_then_warned_of_then_refused(cli, model_dir):
    lines = [f"w5 w6 w7 w8 w9 {i:03}" for i in range(100)]
    for long_words, share in ((1, 130 / 1430), (4, 520 / 1820)):
        written([*lines, *["a" * 130] * long_words])
        assert cli.json("tokenizer", "a.txt")["lost_share"] == pytest.approx(share)
    train = ["train", "--validation_split_percentage", 0, "--train_file"]
    assert cli.json(*train, "a.txt", "--dry_run")["lost_share"] == 0  # the kind is chosen on lines from all of the file
    train[1:1] = ["--tokenizer_type", "wordpiece"]
    assert "28.6%" in (message := cli.error(*train, "a.txt"))
    assert "--tokenizer_type" in message
    assert "--tokenizer_type" in cli.json(*train, written([*lines, "a" * 130]), "--dry_run")["warnings"][0]
    accents = cli.json("tokenizer", written(["W5 w6\u0301 \t w7 w8"]), "--tokenizer_name", model_dir)
    assert accents["lost_share"] == pytest.approx(1 / 9) and "accents" in accents["warnings"][0]
    assert accents["sample"]["tokens"] == ["w5", "w6", "w7", "w8"] and accents["tokens_a_word"] == 1
    unknown = written(['{"input_ids": [1, 1, 1]}'], "a.jsonl")
    assert "nothing to learn" in cli.error("train", "--train_file", unknown, "--tokenizer_name", model_dir)


def test_the_tokenizer_command_saves_the_one_that_a_run_would_train(cli, corpus):
    assert "word" in cli.text("tokenizer", corpus, "--tokenizer_type", "bpe", "--output_dir", "tok")
    flags = ["train", "--train_file", corpus, "--dry_run", "--validation_split_percentage", 0]
    given, own = cli.json(*flags, "--tokenizer_name", "tok"), cli.json(*flags, "--tokenizer_type", "bpe")
    assert given["fingerprint"] == own["fingerprint"]


@pytest.mark.parametrize("language", ["de", "hi", "th"])
def test_xquad_is_refused_with_the_flag_to_give_and_then_read_whole(cli, language):
    command = ["train", "--train_file", shared_data(f"xquad.{language}.json"), "--dry_run"]
    assert "'paragraphs.context'" in cli.error(*command) and "--text_column" in cli.err
    result = cli.json(*command, "--text_column", "paragraphs.context", "--tokenizer_type", "bpe")
    assert (result["documents"], result["lost_share"]) == (240, 0)
