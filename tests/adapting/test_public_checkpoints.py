"""What public checkpoints bring that a new model lacks: Python tokenizers, other heads, poolers, embedder files."""

import json
import logging
from pathlib import Path

import pytest
import torch
import transformers
from families import SENTENCES, proteins, save_family
from helpers import assert_close
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*tokens are special")


@pytest.fixture
def adapt(cli):
    (text := Path("text.txt").resolve()).write_text("\n".join(SENTENCES))
    flags = ["--train_file", text, "--max_steps", 2, "--max_seq_length", 16, "--validation_split_percentage", 0]
    return ["train", *flags, "--model_name_or_path"]


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def test_a_python_tokenizer_gives_one_token_for_each_residue(cli):
    source, chains = save_family("esm", "esm"), proteins()
    Path("a.fasta").write_text("".join(f">p{i}\n{chain[:5]}\n{chain[5:]}\n" for i, chain in enumerate(chains)))
    train = ["train", "--model_name_or_path", source, "--train_file", "a.fasta", "--max_steps", 1]
    result = cli.json(*train)
    assert (result["tokens"], result["unknown_share"]) == (sum(map(len, chains)), 0)
    assert cli.json("tokenizer", "a.fasta", "--tokenizer_name", source)["sample"]["tokens"] == list(chains[0])
    (tokens,) = cli.json("mask", source, "MK<mask>V", "--mlm_probability", 0)["rows"]
    assert [each["token"] for each in tokens if each["token"] != "<unk>"] == ["<cls>", "M", "K", "V", "<eos>"]
    assert "word_ids" in cli.error(*train, "--whole_word_mask", "--output_dir", "words")


def save_deberta_v3(folder):
    """As published: the head is called `lm_predictions`, and the config has no `legacy`. Returns the right model."""
    save_family("deberta-v2", folder, spare_ids=1, legacy=False)
    model, config = AutoModelForMaskedLM.from_pretrained(folder), json.loads(Path(folder, "config.json").read_text())
    tensors = {**model.state_dict(), "mask_predictions.classifier.weight": torch.randn(1, 32)}
    torch.save(tensors, Path(folder, "pytorch_model.bin"))
    Path(folder, "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in ("legacy", "architectures")})
    )
    Path(folder, "model.safetensors").unlink()
    return model.requires_grad_(False)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["", "thrombo", "thrombo hepato myco"])  # one id is spare
def test_the_head_of_deberta_v3_is_loaded_and_grows_with_the_vocabulary(cli, adapt, caplog, words):
    published = save_deberta_v3("v3")
    tokenizer = AutoTokenizer.from_pretrained("v3")
    Path("words.txt").write_text("\n".join(words.split()))
    flags = ["--add_tokens", "words.txt"] if words else []
    cli.text(*adapt, "v3", "--learning_rate", 0, "--save_steps", 1, *flags)
    batch = tokenizer("Anna moved [MASK] Oslo", return_tensors="pt")
    expected = published(**batch).logits
    new = [expected[..., ids].mean(-1, keepdim=True) for ids in (tokenizer.encode(w)[1:-1] for w in words.split())]
    grown = torch.cat([expected[..., : len(tokenizer)], *new], -1) if words else expected
    assert_close(AutoModelForMaskedLM.from_pretrained("ckpt")(**batch).logits, grown, 1e-5)
    assert "mask_predictions.classifier.weight" in weights("ckpt") and "head" not in caplog.text + cli.err
    best = expected[batch["input_ids"] == tokenizer.mask_token_id][0, : len(tokenizer)].argmax().item()
    assert cli.json("fill", "v3", "Anna moved [MASK] Oslo")["masks"][0][0]["id"] == best
    cli.text("train", "--resume_from_checkpoint", "ckpt/checkpoint-1", "--output_dir", "again")
    assert_close(weights("again"), weights("ckpt"), 0)


def test_a_longer_tokenizer_may_leave_spare_ids(cli, adapt):
    tokenizer = AutoTokenizer.from_pretrained(save_family("deberta-v2", "source", spare_ids=16))
    assert len(tokenizer) + 16 == AutoModel.from_pretrained("source").config.vocab_size
    tokenizer.add_tokens(["thrombo"])
    tokenizer.save_pretrained("longer")
    cli.text(*adapt, "source", "--tokenizer_name", "longer")
    assert AutoModel.from_pretrained("ckpt").config.vocab_size == len(tokenizer) + 15
    assert len(cli.json("fill", "ckpt", "thrombo [MASK]")["masks"]) == 1


def test_a_new_head_is_announced(cli, adapt, caplog):
    with caplog.at_level(logging.WARNING):
        cli.text(*adapt, save_family("deberta-v2", "bare", AutoModel))
    assert "newly initialized" in caplog.text + cli.err


@pytest.mark.parametrize(
    ("family", "model_class", "flags"),
    [
        ("bert", transformers.AutoModelForPreTraining, "--save_as stock"),
        ("bert", AutoModel, ""),
        ("bert", AutoModel, "--objective electra --save_as stock"),
        ("roberta", AutoModel, ""),
        ("albert", transformers.AutoModelForPreTraining, ""),
        ("mpnet", AutoModel, ""),
    ],
)
def test_the_pooler_survives_adapting_and_export(cli, adapt, family, model_class, flags):
    source = save_family(family, "source", model_class)
    cli.text(*adapt, source, "--learning_rate", 0.01, *flags.split())
    cli.text("export", "ckpt", "exported")
    original = AutoModel.from_pretrained(source)
    for folder in ("ckpt", "exported"):
        found, report = AutoModel.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"]
        assert_close(found.pooler.state_dict(), original.pooler.state_dict(), 0)
        assert not found.get_input_embeddings().weight.equal(original.get_input_embeddings().weight)
        assert not model_class.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]


def test_old_tensor_names_and_buffers_are_not_saved_twice(cli, adapt):
    expected = weights(source := save_family("bert", "source", transformers.AutoModelForPreTraining))
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x for name, x in expected.items()
    }
    old["bert.embeddings.position_ids"] = torch.arange(66)[None]
    old["cls.predictions.decoder.weight"] = expected["bert.embeddings.word_embeddings.weight"].clone()
    save_file(old, source / "model.safetensors", metadata={"format": "pt"})
    cli.text(*adapt, source, "--learning_rate", 0, "--save_as", "stock")
    assert_close(weights("ckpt"), expected, 0)


@pytest.mark.slow
def test_an_embedder_stays_the_same_kind_of_embedder(cli, adapt, monkeypatch):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(str(save_family("bert", "encoder", AutoModel)), max_seq_length=12)
    stack = [encoder, modules.Pooling(32, "cls"), modules.Dense(32, 8), modules.Normalize()]
    original = SentenceTransformer(modules=stack, device="cpu", prompts={"query": "we met "})
    original.save("embedder", create_model_card=False)
    flags = [*adapt, Path("embedder").resolve(), "--learning_rate", 0]
    cli.text(*flags)
    cli.text(*flags, "--save_as", "stock", "--output_dir", "plain")
    cli.text("export", "ckpt", "exported")
    with monkeypatch.context() as patch:  # a folder that is in use is replaced file by file
        patch.chdir("ckpt")
        cli.text(*flags, "--output_dir", ".", "--overwrite_output_dir")
    texts = [SENTENCES[0], " ".join(SENTENCES)]
    for folder in ("ckpt", "plain", "exported"):
        found = SentenceTransformer(folder, device="cpu")
        assert list(map(type, found)) == list(map(type, original)) and found.max_seq_length == 12
        assert found.encode_query(texts) == pytest.approx(original.encode_query(texts), abs=1e-6)
    cli.text(*adapt, "encoder", "--overwrite_output_dir")
    assert not Path("ckpt/modules.json").exists()


@pytest.mark.parametrize(
    ("listing", "cause"), [('[{"path": "../elsewhere"}]', "not inside"), ("{]", "list of modules")]
)
def test_a_bad_list_of_modules_is_refused_before_training(cli, adapt, listing, cause):
    (save_family("bert", "source") / "modules.json").write_text(listing)
    assert cause in cli.error(*adapt, "source") and not Path("ckpt").exists()


def test_each_listed_word_gets_one_id_and_every_line_is_counted(cli, adapt):
    source = save_family("bert", "source")
    words = ["Thrombocytopenia", "thrombocytopenia", "hepatotoxicity\t120", "🧬", "Moved", "\u200b", "heart attack"]
    Path("words.txt").write_text("\r\n".join(words) + "\r\n\r\n", encoding="utf-8-sig")
    result = cli.json(*adapt, source, "--add_tokens", "words.txt")
    old, new = AutoTokenizer.from_pretrained(source), AutoTokenizer.from_pretrained("ckpt")
    ids = new("Thrombocytopenia thrombocytopenia hepatotoxicity 🧬 heart attack", add_special_tokens=False)["input_ids"]
    assert [i - len(old) for i in ids] == [0, 0, 1, 2, 3] and len(new) == len(old) + 4
    assert result["added_words"] == {"added": 4, "known": 1, "skipped": {"repeated": 1, "without any token": 1}}
    assert "4 added, 1 already known; skipped 1 repeated, 1 without any token" in cli.err
    Path("words.txt").write_text("asthma\nhepatotoxicity\tnoun\n")
    assert "words.txt, line 2" in cli.error(*adapt, source, "--add_tokens", "words.txt", "--output_dir", "other")


def test_a_word_that_is_spelled_like_a_piece_is_skipped_and_counted(cli, adapt):
    source = save_family("roberta", "source")
    Path("words.txt").write_text("J\nthrombo\n")  # "J" is a token, but not the one for the word " J"
    result = cli.json(*adapt, source, "--add_tokens", "words.txt", "--dry_run")
    assert result["added_words"] == {"added": 1, "known": 0, "skipped": {"spelled like another token": 1}}
