import errno
import json
import logging
import os
import pickle

import pytest
import torch
import transformers
from helpers import SMALL, VOCAB, assert_close, legacy, make_batch, run_python, scramble, small_model, twins
from safetensors.torch import load_file, save_file

import hf_pcgmlm as pcg
from hf_pcgmlm.model.bert import checkpoint

CFG = pcg.BertConfig(VOCAB, 64, 32, 4, 2, 48)
IDS = make_batch()["input_ids"]


def opened(kind, folder, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("writer", ["plain", "save_bert", "save_pretrained", "upstream", "sharded", "gamma"])
def test_checkpoints_cross_in_every_direction(tmp_path, writer):
    ours, upstream = twins(dtype=torch.float32)
    if writer == "plain":
        pcg.save_bert(pcg.load_hf_bert(pcg.BertForMLM(CFG), upstream.state_dict()), tmp_path)
    elif writer == "save_bert":
        pcg.save_bert(ours, tmp_path)
    else:
        (ours if writer == "save_pretrained" else upstream).save_pretrained(
            tmp_path, max_shard_size="20KB" if writer == "sharded" else "1GB"
        )
    if writer == "gamma":
        save_file(legacy(load_file(tmp_path / "model.safetensors")), tmp_path / "model.safetensors", {"format": "pt"})
    expected = upstream.eval()(IDS).logits
    for kind in (pcg.PCGBertForMaskedLM, transformers.BertForMaskedLM, transformers.AutoModelForMaskedLM):
        assert_close(opened(kind, tmp_path)(IDS).logits, expected, 1e-5)
    plain = pcg.load_bert(tmp_path)
    assert not plain.training and plain.cls.predictions.decoder.weight is plain.bert.embeddings.word_embeddings.weight
    assert_close(plain(IDS)[0], expected, 1e-5)
    encoder = opened(pcg.PCGBertModel, tmp_path, add_pooling_layer=False)
    assert_close(encoder(IDS).last_hidden_state, upstream.bert(IDS).last_hidden_state, 1e-5)
    assert not [name for file in tmp_path.glob("*.safetensors") for name in load_file(file) if "decoder" in name]


def test_transformers_weights_are_saved_again_as_ours_without_a_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    source = transformers.BertForPreTraining(transformers.BertConfig(**SMALL))
    source.save_pretrained(tmp_path / "upstream")
    weights = tmp_path / "upstream" / "model.safetensors"
    save_file(legacy(load_file(weights)), weights, {"format": "pt"})
    caplog.clear()
    pcg.PCGBertForMaskedLM.from_pretrained(tmp_path / "upstream").save_pretrained(tmp_path / "ours")
    assert type(transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "ours")) is pcg.PCGBertForMaskedLM
    assert not caplog.records and "bert.embeddings.LayerNorm.weight" in load_file(
        tmp_path / "ours" / "model.safetensors"
    )


def test_an_encoder_alone_is_saved_and_filled(tmp_path):
    upstream = twins(dtype=torch.float32)[1].eval()
    for state in (upstream.state_dict(), legacy(upstream.bert.state_dict())):
        encoder = pcg.load_hf_bert(pcg.BertEncoder(CFG), state).eval()
        assert_close(encoder(IDS), upstream.bert(IDS)[0], 1e-5)
        assert pcg.hf_bert_encoder_sd(state, 2).keys() == encoder.state_dict().keys()
    pcg.save_bert(encoder, tmp_path)
    assert_close(opened(transformers.BertModel, tmp_path, add_pooling_layer=False)(IDS)[0], encoder(IDS), 1e-5)
    with pytest.raises(ValueError, match="cls.predictions"):
        pcg.load_bert(tmp_path)


def test_a_state_dict_that_does_not_fit_is_refused():
    state = twins()[1].state_dict()
    with pytest.raises(KeyError, match="encoder.layer.2.attention"):
        pcg.hf_bert_encoder_sd(state, 3)
    with pytest.raises(TypeError, match="Linear"):
        pcg.load_hf_bert(torch.nn.Linear(1, 1), state)
    with pytest.raises(ValueError, match="1 layers"):
        pcg.load_hf_bert(small_model(num_hidden_layers=1), state)
    with pytest.raises(ValueError, match="decoder"):
        pcg.load_hf_bert(small_model(), {**state, "cls.predictions.decoder.weight": torch.zeros(VOCAB, 32).double()})


@pytest.mark.slow
def test_the_auto_map_works_without_the_import_and_survives_a_save(model_dir, tmp_path):
    script = f"""
import transformers as T
T.AutoTokenizer.from_pretrained({str(model_dir)!r})
model = T.AutoModelForMaskedLM.from_pretrained({str(model_dir)!r}, trust_remote_code=True)
model.save_pretrained({str(tmp_path / "again")!r})
print(type(model).__name__)"""
    assert run_python("-c", script).split()[-1] == "PCGBertForMaskedLM"
    assert sorted(os.listdir(tmp_path / "again")) == ["config.json", "model.safetensors", "modeling_pcg_bert.py"]


def test_the_fill_mask_pipeline_gives_transformers_answers(model_dir, tok):
    upstream = transformers.BertForMaskedLM.from_pretrained(model_dir)
    got, expected = (
        transformers.pipeline("fill-mask", model, tokenizer=tok)("w5 [MASK] w7") for model in (str(model_dir), upstream)
    )
    assert [(a["token"], pytest.approx(a["score"], abs=1e-6)) for a in got] == [
        (a["token"], a["score"]) for a in expected
    ]


@pytest.mark.parametrize("width", [32, 16])
def test_a_save_that_dies_at_any_step_leaves_one_whole_model(tmp_path, monkeypatch, width):
    """The folder is opened before each step that changes a name, which is all that a kill could leave."""
    old, new, folder, found = (
        scramble(small_model(), 1),
        scramble(small_model(hidden_size=width), 2),
        tmp_path / "m",
        [],
    )
    old.save_pretrained(folder, max_shard_size="20KB" if width == 16 else "1GB")
    (folder / "notes.txt").write_text("mine")

    def watch(function):
        def watched(*args, **kwargs):
            try:
                model = pcg.load_bert(folder)
            except pcg.UsageError as error:
                model = pcg.load_bert(str(error).split("the whole model is in ")[1])
            found.append(model.cls.predictions.bias)
            assert (folder / "notes.txt").read_text() == "mine"
            return function(*args, **kwargs)

        return watched

    for owner, name in [
        (os, "replace"),
        (os, "rename"),
        (os, "unlink"),
        (checkpoint, "save_file"),
    ]:
        monkeypatch.setattr(owner, name, watch(getattr(owner, name)))
    pcg.save_bert(new, folder)
    monkeypatch.undo()
    assert {tuple(bias.tolist()) for bias in found} == {tuple(m.cls.predictions.bias.tolist()) for m in (old, new)}
    assert sorted(os.listdir(folder)) == ["config.json", "model.safetensors", "modeling_pcg_bert.py", "notes.txt"]
    assert os.listdir(tmp_path) == ["m"]


def test_a_full_disk_leaves_the_old_model(model_dir, monkeypatch):
    before = {path.name: path.read_bytes() for path in model_dir.iterdir()}

    def full(tensors, path, **_):
        with open(path, "wb") as file:
            file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint, "save_file", full)
    with pytest.raises(OSError, match="No space"):
        pcg.save_bert(small_model(), model_dir)
    assert {path.name: path.read_bytes() for path in model_dir.iterdir()} == before


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps({**json.loads((folder / "config.json").read_text()), **changes}))


def change_weights(folder, name, value):
    tensors = {**load_file(folder / "model.safetensors"), name: value}
    save_file(
        {k: v.clone() for k, v in tensors.items() if v is not None}, folder / "model.safetensors", {"format": "pt"}
    )


class Marker:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def only_a_pickle(folder):
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Marker()))


QUERY = "bert.encoder.layer.1.attention.self.query.weight"
DAMAGE = {
    "cut off": (lambda f: os.truncate(f / "model.safetensors", 9000), "model.safetensors"),
    "missing tensor": (lambda f: change_weights(f, QUERY, None), f"model.safetensors lacks the tensor {QUERY}"),
    "wrong shape": (lambda f: change_weights(f, QUERY, torch.zeros(3, 3)), f"model.safetensors: {QUERY}"),
    "fewer layers": (lambda f: change_config(f, num_hidden_layers=1), "model.safetensors holds"),
    "newer format": (lambda f: change_config(f, pcgmlm_format=2), "config.json has format version 2"),
    "broken config": (lambda f: (f / "config.json").write_text("{"), "config.json"),
    "no config": (lambda f: (f / "config.json").unlink(), "config.json"),
    "absurd depth": (lambda f: change_config(f, num_hidden_layers=10**9), "config.json"),
    "absurd width": (lambda f: change_config(f, hidden_size=2**20), "config.json"),
    "far too wide": (lambda f: change_config(f, hidden_size=2**14), "config.json"),
    "pickle": (only_a_pickle, "pytorch_model.bin"),
    "broken tokenizer": (lambda f: (f / "tokenizer.json").write_text("{}"), "tokenizer.json"),
}


@pytest.mark.parametrize(("damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_directory_gets_one_message_that_names_the_file(cli, model_dir, corpus, damage, cause):
    damage(model_dir)
    assert cause in cli.error("fill", model_dir, "w5 [MASK]")
    assert cause in cli.error("export", model_dir, "out")
    assert cause in cli.error("train", "--model_name_or_path", model_dir, "--train_file", corpus)
    assert not os.path.exists("unpickled")


KINDS = ["Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"]
CLASSES = [*(getattr(pcg, f"PCGBert{kind}") for kind in KINDS), pcg.PCGElectraForPreTraining]


@pytest.mark.parametrize("written_by", [*CLASSES, transformers.BertModel, transformers.BertForPreTraining])
@pytest.mark.slow
def test_every_kind_of_checkpoint_opens_in_every_class_and_starts_a_run(cli, quick, tok, written_by):
    config = (pcg.PCGBertConfig if written_by in CLASSES else transformers.BertConfig)(**SMALL)
    saved = scramble(written_by(config))
    saved.save_pretrained("start")
    tok.save_pretrained("start")
    for kind in CLASSES:
        model = kind.from_pretrained("start")
        assert all(not p.is_meta and p.isfinite().all() and p.abs().max() < 3 for p in model.parameters())
        assert_close(model.base_model.encoder.state_dict(), saved.base_model.encoder.state_dict(), 0)
        if (decoder := model.get_output_embeddings()) is not None:
            assert decoder.weight is model.get_input_embeddings().weight
            assert [p is decoder.bias for _, p in model.named_parameters(remove_duplicate=False)].count(True) == 2
    for objective in ("mlm", "electra"):
        assert cli.json(*quick, "--model_name_or_path", "start", "--objective", objective, "--output_dir", objective)


def test_weights_that_were_published_only_as_a_pickle_open(cli, model_dir):
    expected = cli.json("fill", model_dir, "w5 [MASK]")
    torch.save(load_file(model_dir / "model.safetensors"), model_dir / "pytorch_model.bin")
    (model_dir / "model.safetensors").unlink()
    assert cli.json("fill", model_dir, "w5 [MASK]")["masks"][0] == list(map(pytest.approx, expected["masks"][0]))
