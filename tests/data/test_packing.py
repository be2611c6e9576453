from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, make_rows, real_rows, shared_data
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from hf_pcgmlm import PCGMLMCollator
from hf_pcgmlm.data.corpus.packing import Packer, numbered_examples


@given(st.lists(st.lists(st.integers(5, 89), min_size=1, max_size=30), min_size=1, max_size=25), st.integers(3, 20))
def test_each_document_gets_special_tokens_and_is_cut_only_if_it_is_too_long(tok, documents, length):
    rows = list(
        numbered_examples(Packer(tok, length, False, fit=True), (" ".join(f"w{i}" for i in d) for d in documents))
    )
    found = [tuple(text) for row in rows for text in np.split(row["input_ids"], np.cumsum(row["seq_lengths"])[:-1])]
    expected = [(2, *d[at : at + length - 2], 3) for d in documents for at in range(0, len(d), length - 2)]
    sizes = sorted(len(row["input_ids"]) for row in rows)
    assert Counter(found) == Counter(expected) and sizes[-1] <= length
    assert len(rows) == 1 or sizes[0] + sizes[1] > length  # no two sequences would fit in one


@pytest.mark.parametrize("recipe", [{}, {"whole_word_mask": True}, {"span_mask": True}, {"exact_count": True}])
def test_a_document_gets_the_same_mask_padded_flattened_or_packed(tok, recipe):
    texts, (padded, flat) = make_rows(7), (PCGMLMCollator(tok, seed=1, padding_free=free, **recipe) for free in (0, 1))
    padded.set_epoch(2), flat.set_epoch(2)
    expected = padded(texts)
    packed = [{"input_ids": sum(some, []), "seq_lengths": list(map(len, some))} for some in (texts[:3], texts[3:])]
    for batch in (flat(texts), flat(packed)):
        assert set(batch) == {"input_ids", "labels", "position_ids"}
        assert batch["position_ids"].tolist() == [[at for text in texts for at in range(len(text))]]
        assert all(batch[name].tolist() == [sum(real_rows(expected, name), [])] for name in ("input_ids", "labels"))
    with pytest.raises(ValueError, match="add up to 3"):
        flat([{"input_ids": texts[0], "seq_lengths": [1, 2]}])


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--streaming --model_type modernbert", "--objective electra"])
def test_the_command_packs_documents_and_resumes_exactly_and_eval_repeats_its_figure(cli, quick, corpus, flags):
    Path("held.txt").write_text("w7 w8 w9 w10 w11 w12\nw5 w6\n" * 40)
    settings = ["--packing", "documents", "--max_seq_length", 40, "--validation_file", "held.txt", "--save_steps", 2]
    result = cli.json(*quick, *settings, *flags.split())
    assert (result["train_tokens"] + 2 * 200) / (40 * result["train_rows"]) > 0.97
    found = cli.json("eval", "ckpt", "held.txt", "--packing", "documents", "--batch_size", 3)
    assert found["eval_loss"] == pytest.approx(result["eval_loss"], rel=1e-5)
    cli.text("train", "--resume_from_checkpoint", "ckpt/checkpoint-2", "--output_dir", "again")
    assert_close(load_file("again/model.safetensors"), load_file("ckpt/model.safetensors"), 0)


@pytest.mark.parametrize("flags", ["--model_type roberta", "--objective t5", "--line_by_line", "--pad_to_max_length"])
def test_what_cannot_keep_documents_apart_is_refused(cli, quick, flags):
    message = cli.error(*quick, "--packing", "documents", *flags.split())
    assert "packing documents" in message or "padding_free" in message


@pytest.mark.hub
def test_wikipedias_sequences_of_512_are_98_percent_full(cli):
    text, name = shared_data("wikipedia-test.jsonl.gz"), "google-bert/bert-base-uncased"
    flags = ["--packing", "documents", "--max_seq_length", 512, "--validation_split_percentage", 0, "--dry_run"]
    result = cli.json("train", "--train_file", text, "--tokenizer_name", name, *flags)
    assert (result["train_tokens"] + result["train_framing"]) / (512 * result["train_rows"]) >= 0.98
