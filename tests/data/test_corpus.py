"""From documents to sequences: nothing dropped, nothing leaked, nothing stale."""

import json
import os
import random
import threading

import pytest
from helpers import hub_tokenizer, make_tokenizer

from hf_pcgmlm.data.corpus import packing
from hf_pcgmlm.data.corpus import prepare as preparation
from hf_pcgmlm.data.corpus.passages import BuiltinPart
from hf_pcgmlm.data.corpus.prepare import CorpusSpec, prepare
from hf_pcgmlm.data.corpus.streaming import StreamedDataset
from hf_pcgmlm.data.tokenizing.encoder import TextEncoder
from hf_pcgmlm.data.tokenizing.kinds import TokenizerSpec, train_wordpiece
from hf_pcgmlm.options.base import ReadOptions
from hf_pcgmlm.readers.documents import ReadCounts, read_documents
from hf_pcgmlm.readers.sources import file_parts


def parts(path):
    return file_parts(path, ReadOptions()) if path else []


def prepared(path, tok, validation=None, length=16, **plan):
    return prepare(parts(path), parts(validation), tok, CorpusSpec(ReadOptions(), length, **plan))


def rows_of(corpus, split="train"):
    return list(corpus.rows(split)["input_ids"]) if corpus.rows(split) else []


def text_ids(rows):
    return [i for row in rows for i in row[1:-1]]


@pytest.mark.parametrize("line_by_line", [False, True])
def test_every_token_occurs_once_between_the_special_tokens(corpus, line_by_line):
    tok = make_tokenizer()
    tok("w5", truncation=True, max_length=4, padding="max_length")  # a tokenizer remembers these
    found = prepared(corpus, tok, line_by_line=line_by_line, held_out_share=0)
    rows, lines = rows_of(found), [[int(word[1:]) for word in line.split()] for line in corpus.read_text().splitlines()]
    runs = lines if line_by_line else [sum(lines, [])]
    assert rows == [[2, *run[at : at + 14], 3] for run in runs for at in range(0, len(run), 14)]
    assert list(found.rows("train")["mask_key"]) == list(range(len(rows)))


@pytest.mark.parametrize("line_by_line", [False, True])
@pytest.mark.slow
def test_a_line_of_5_mb_is_split_and_loses_nothing(tmp_path, tok, line_by_line):
    ids = random.Random(0).choices(range(10, 90), k=1_300_000)
    (tmp_path / "long.txt").write_text(" ".join(f"w{i}" for i in ids))
    found = prepared(tmp_path / "long.txt", tok, length=128, line_by_line=line_by_line)
    train, held = rows_of(found), rows_of(found, "validation")
    assert sorted(text_ids(train + held)) == sorted(ids) and max(map(len, train)) == 128
    assert 0.04 < len(held) / len(train) < 0.06


def test_validation_documents_and_their_copies_never_train(tmp_path, corpus, tok):
    lines = corpus.read_text().splitlines()
    corpus.write_text("\n".join(lines + [f"  {line.upper()}" for line in lines] + lines))
    found = prepared(corpus, tok, length=64, line_by_line=True)
    train, held = ({tuple(row) for row in rows_of(found, split)} for split in ("train", "validation"))
    assert held and not train & held and len(train | held) == len(lines)

    (tmp_path / "held.txt").write_text("\n".join(lines[:5]))
    found = prepared(corpus, tok, tmp_path / "held.txt", length=64, line_by_line=True)
    assert not {tuple(row) for row in rows_of(found)} & {tuple(row) for row in rows_of(found, "validation")}
    assert found.summary["skipped"] == {"also in the validation text": 15}
    with pytest.raises(ValueError, match="also in the validation"):
        prepared(corpus, tok, corpus)


def test_the_built_in_text_has_no_repeats_and_trains_the_same_tokenizer_each_time():
    tally = ReadCounts()
    texts = list(read_documents([BuiltinPart()], None, tally))
    assert len(set(texts)) == len(texts) > 1000 and tally.skipped["repeated"] > 100
    first, second = (train_wordpiece(texts, 2000, True).get_vocab() for _ in range(2))
    assert first == second and len(first) == 2000


def test_a_tokenizer_never_outgrows_its_size():
    assert len(train_wordpiece(["".join(map(chr, range(0x4E00, 0x5E00))), "some latin"], 100, True)) <= 100


def test_the_cache_serves_the_same_content_only(corpus, tok, monkeypatch):
    first, stat = prepared(corpus, tok), corpus.stat()
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "_build", None)
        assert prepared(corpus, tok).summary == first.summary
    corpus.write_text(corpus.read_text().replace("w11", "w12"))
    os.utime(corpus, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    changed = prepared(corpus, tok)
    assert 11 not in text_ids(rows_of(changed)) and changed.summary["fingerprint"] != first.summary["fingerprint"]
    assert prepared(corpus, make_tokenizer(30)).summary["warnings"][0].count("unknown")


def test_examples_of_token_ids_stay_separate_sequences(tmp_path, tok):
    path = tmp_path / "ids.jsonl"
    path.write_text("\n".join(json.dumps({"input_ids": row}) for row in ([2, 5, 6, 3, 0, 0], [7, 8], [2, 9, 3, 10, 3])))
    assert rows_of(prepared(path, tok, held_out_share=0)) == [[2, 5, 6, 3], [2, 7, 8, 3], [2, 9, 3, 10, 3]]
    with pytest.raises(ValueError, match="--tokenizer_name"):
        prepared(path, None, tokenizer=TokenizerSpec(100))
    path.write_text('{"input_ids": [5, 999]}')
    with pytest.raises(ValueError, match="999.*120"):
        prepared(path, tok)


@pytest.mark.hub
def test_a_special_token_in_the_text_stays_text(tmp_path):
    tok = hub_tokenizer("google-bert/bert-base-uncased")
    (tmp_path / "a.txt").write_text("type [MASK] or [PAD]")
    assert tok.decode(text_ids(rows_of(prepared(tmp_path / "a.txt", tok)))) == "type [ mask ] or [ pad ]"


def test_a_stream_prepares_only_its_head_and_trains_on_all_that_is_not_held_out(corpus, tok, monkeypatch):
    monkeypatch.setattr(preparation, "SAMPLE_CHARS", 3000)
    plan = CorpusSpec(ReadOptions(), 64, line_by_line=True, streaming=True)
    head = prepare(parts(corpus), [], tok, plan)
    assert head.summary["head_of_stream_only"] and head.summary["documents"] < 100
    stream, epochs = StreamedDataset(parts(corpus), tok, plan, head.held_out, seed=0), []
    for epoch in (0, 1):
        stream.set_epoch(epoch)
        epochs.append([row["input_ids"].tolist() for row in stream])
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1])
    assert sorted(epochs[0] + rows_of(head, "validation")) == sorted(tok(corpus.read_text().splitlines())["input_ids"])


@pytest.mark.parametrize("workers", [1, 3])
def test_workers_sets_the_threads_that_tokenize_and_changes_nothing_else(corpus, tok, monkeypatch, workers):
    monkeypatch.setattr(packing, "_BATCH_CHARS", 500)
    spec, environment = CorpusSpec(ReadOptions(), 16), dict(os.environ)
    expected = prepare(parts(corpus), [], tok, spec)
    expected_rows, encode = rows_of(expected), TextEncoder.encode
    threads, all_started = set(), threading.Event()

    def watched(self, documents):
        assert self.serial  # else the library's own pool would do the work
        threads.add(threading.current_thread().name.rpartition("_")[2])  # its number in the pool
        if len(threads) == workers:
            all_started.set()
        assert all_started.wait(30)
        return encode(self, documents)

    monkeypatch.setattr(TextEncoder, "encode", watched)
    found = prepare(parts(corpus), [], tok, spec, overwrite=True, workers=workers)
    assert (found.folder, found.summary, rows_of(found)) == (expected.folder, expected.summary, expected_rows)
    stream = StreamedDataset(parts(corpus), tok, spec, found.held_out, seed=None, workers=workers)
    assert [example["input_ids"].tolist() for example in stream] == expected_rows
    assert len(threads) == workers and dict(os.environ) == environment
