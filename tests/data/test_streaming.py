"""A stream that a worker process makes ahead of training."""

import os

import numpy as np
import pytest
from safetensors.torch import load_file

from hf_pcgmlm import UsageError
from hf_pcgmlm.data.corpus import streaming
from hf_pcgmlm.data.corpus.prepare import CorpusSpec
from hf_pcgmlm.data.tokenizing.encoder import TextEncoder
from hf_pcgmlm.options.base import ReadOptions
from hf_pcgmlm.readers.sources import file_parts


def stream(path, tok, background, **settings):
    spec, nothing = CorpusSpec(ReadOptions(), 16, **settings), np.zeros(0, np.uint64)
    return streaming.StreamedDataset(file_parts(path, spec.read), tok, spec, nothing, 0, background=background)


@pytest.mark.parametrize("fit_documents", [False, True])
def test_a_worker_gives_the_same_examples_and_counts_in_each_epoch(corpus, tok, monkeypatch, fit_documents):
    monkeypatch.setattr(streaming, "_CHUNK", 7)
    here, there = (stream(corpus, tok, background, fit_documents=fit_documents) for background in (False, True))
    environment = dict(os.environ)
    for epoch in (0, 1):
        here.set_epoch(epoch), there.set_epoch(epoch)
        np.testing.assert_equal(list(there), list(here))
    assert there.tally == here.tally and there.tally.documents == 200 and dict(os.environ) == environment


def test_an_error_in_the_text_has_the_same_message_from_a_worker(tmp_path, tok):
    (tmp_path / "a.jsonl").write_text('{"text": "w5 w6"}\n' * 3000 + '{"text": \n')
    messages = []
    for background in (False, True):
        with pytest.raises(UsageError, match="line 3001") as caught:
            list(stream(tmp_path / "a.jsonl", tok, background))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.slow
def test_with_loader_workers_the_training_process_tokenizes_nothing_and_learns_the_same(cli, quick, monkeypatch):
    flags = [*quick, "--streaming", "--dropout", 0.1, "--eval_strategy", "no"]
    cli.text(*flags, "--output_dir", "here")
    encode, trainer_process = TextEncoder.encode, os.getpid()

    def elsewhere(self, documents):
        assert os.getpid() != trainer_process
        return encode(self, documents)

    monkeypatch.setattr(TextEncoder, "encode", elsewhere)
    cli.text(*flags, "--output_dir", "there", "--dataloader_num_workers", 1)
    here, there = (load_file(f"{folder}/model.safetensors") for folder in ("here", "there"))
    assert all(here[name].equal(there[name]) for name in here)
