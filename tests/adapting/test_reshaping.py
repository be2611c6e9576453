"""Trimming, replacing and cutting a pretrained model. The expected values come from plain transformers."""

import html
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from families import FAMILIES, SENTENCES, proteins, save_family
from helpers import assert_close, shared_data
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer
from xopen import xopen

from hf_pcgmlm.data.tokenizing.kinds import TokenizerSpec, train_tokenizer
from hf_pcgmlm.data.tokenizing.matching import old_pieces
from hf_pcgmlm.model.reshape import compose_embeddings, refine_embeddings

pytestmark = pytest.mark.filterwarnings("ignore:.*tokens are special")
TRIMMABLE = [family for family in FAMILIES if family != "esm"]
LAYERS = {"num_hidden_layers": 3}
WORDS = "bert.embeddings.word_embeddings.weight"


@pytest.fixture
def train(cli):
    Path("text.txt").write_text("\n".join(SENTENCES))
    flags = ["--train_file", "text.txt", "--max_seq_length", 32, "--validation_split_percentage", 0]
    return ["train", *flags, "--save_as", "stock", "--model_name_or_path"]


def plain(folder, model_class=AutoModelForMaskedLM):
    model, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert type(model).__module__.startswith("transformers.") and not report["missing_keys"]
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(folder)


def outputs(model, tokenizer, *texts):
    return model(**tokenizer(*texts, padding=True, return_tensors="pt"), output_hidden_states=True)


@pytest.mark.parametrize("family", TRIMMABLE)
def test_text_whose_tokens_were_kept_gives_the_outputs_that_it_gave_before(cli, train, family):
    source = save_family(family, family)
    old, old_tokenizer = plain(source)
    result = cli.json(*train, source, "--vocab_size", len(old_tokenizer) - 3, "--do_train", "false")
    new, tokenizer = plain("ckpt")
    assert tokenizer("a").keys() == old_tokenizer("a").keys()
    assert len(tokenizer) == new.config.vocab_size <= len(old_tokenizer) - 3
    texts = [*SENTENCES[:3], f"Anna {tokenizer.mask_token} to Oslo"]
    before, after = outputs(old, old_tokenizer, texts), outputs(new, tokenizer, texts)
    kept = old_tokenizer.convert_tokens_to_ids(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    assert_close(after.hidden_states, before.hidden_states, 0)
    assert_close(after.logits, before.logits[..., kept], 1e-6)
    assert tokenizer.unk_token_id not in tokenizer("three jazzy quips")["input_ids"]
    assert result["reshaped"]["parameters"] == [old.num_parameters(), new.num_parameters()]
    assert result["reshaped"]["split_differently"] == 0


def test_the_share_that_is_split_differently_is_reported_and_too_few_tokens_are_refused(cli, train):
    source = save_family("bert", "bert")
    Path("text.txt").write_text("moved moved moved to a\n" * 3)
    old = AutoTokenizer.from_pretrained(source)
    fewest = int(cli.error(*train, source, "--vocab_size", 16).partition("at least ")[2].partition(",")[0])
    assert fewest == len(old) - len(["moved", "to", "we", "met", "one", "two", "three"])
    cli.text(*train, source, "--vocab_size", fewest + 1, "--do_train", "false")
    assert AutoTokenizer.from_pretrained("ckpt").tokenize("moved to a") == ["moved", "t", "##o", "a"]
    assert "20.00% of the corpus's tokens are now split differently" in cli.err
    assert "20.00%" in Path("ckpt/README.md").read_text()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cut_model_gives_the_hidden_states_of_the_layers_that_it_kept(cli, train, family):
    source, texts = save_family(family, family, **LAYERS), proteins(8) if family == "esm" else SENTENCES
    Path("text.txt").write_text("\n".join(texts))
    result = cli.json(*train, source, "--num_layers", 2, "--do_train", "false")
    (old, tokenizer), (new, _) = plain(source), plain("ckpt")
    assert result["reshaped"]["layers"] == [3, 2] and new.config.num_hidden_layers == 2
    before, after = (outputs(model, tokenizer, texts[:1]).hidden_states for model in (old, new))
    has_final_norm = family in ("modernbert", "esm")
    assert len(after) == 3
    assert_close(after[: 3 - has_final_norm], before[: 3 - has_final_norm], 0)
    assert_close(*({n: x for n, x in each.state_dict().items() if ".1." in n} for each in (new, old)), 0)


@pytest.mark.parametrize("family", [family for family in TRIMMABLE if family != "mpnet"])
def test_with_a_replaced_vocabulary_shared_tokens_keep_their_embeddings_and_positions(cli, train, family):
    source = save_family(family, family, **LAYERS)
    flags = ["--tokenizer_type", "wordpiece", "--vocab_size", 120, "--num_layers", 2]
    cli.text(*train, source, *flags, "--do_train", "false")
    (old, old_tokenizer), (new, tokenizer) = plain(source), plain("ckpt")
    assert len(tokenizer) == new.config.vocab_size and len(tokenizer.tokenize("Anna Boris Clara")) == 3
    texts = [" moved to we met"]  # each of these words is one token in both vocabularies
    before, after = outputs(old, old_tokenizer, texts), outputs(new, tokenizer, texts)
    assert_close(after.hidden_states[1], before.hidden_states[1], 1e-6)
    assert outputs(new, tokenizer, texts, texts).logits.isfinite().all()


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_the_old_pieces_of_a_new_word_are_those_that_the_old_tokenizer_gives_it(cli, family, kind):
    old = AutoTokenizer.from_pretrained(save_family(family, family))
    new = train_tokenizer(["we met in quito", "to quito or riga"] * 50, TokenizerSpec(400, kind, False))
    pieces = old_pieces(old, new)
    spelled = [i for token in new(" quito", add_special_tokens=False)["input_ids"] for i in pieces[token]]
    assert old.decode(spelled).strip(" #") == "quito" and len(spelled) > 1
    assert pieces[new.mask_token_id] == [old.mask_token_id] and pieces[new.pad_token_id] == [old.pad_token_id]


def test_an_embedding_is_composed_around_the_mean_of_all():
    old = torch.tensor([[1.0, 2], [3, 0], [8, 1]])
    expected = torch.tensor([[3.0, 0], [4, 1], [4 - 4 / 2**0.75, 1]])
    assert_close(compose_embeddings(old, [[1], [], [0, 1]]), expected, 1e-6)


def test_a_new_token_moves_towards_the_old_tokens_that_the_corpus_uses_alike(cli):
    model = AutoModelForMaskedLM.from_pretrained(save_family("bert", "bert"))
    matrix = model.get_input_embeddings().weight.requires_grad_(False)
    vectors, before = 100 * torch.randn(len(matrix), 8, generator=torch.Generator().manual_seed(0)), matrix.clone()
    vectors[7] = 0  # the corpus lacks this token
    refine_embeddings(model, [7, 8], vectors)
    shared = [i for i in range(len(matrix)) if i not in (7, 8)]
    features = np.c_[vectors, np.ones(len(vectors))]
    predicted = features[8] @ np.linalg.lstsq(features[shared], before[shared].numpy())[0]
    assert_close(matrix[8], torch.tensor(predicted).float() + (before[8] - before[shared].mean(0)) / 2, 1e-4)
    assert_close(matrix[[*shared, 7]], before[[*shared, 7]], 0)


@pytest.mark.parametrize("flags", ["--tokenizer_type wordpiece", "--num_layers 1", "headless"])
def test_a_head_that_does_not_fit_starts_from_the_frequencies_of_the_corpus(cli, train, flags):
    source = save_family("bert", "bert", AutoModel if flags == "headless" else AutoModelForMaskedLM, **LAYERS)
    Path("text.txt").write_text("we we we we we we met met met to\n" * 200)
    cli.text(*train, source, *flags.removeprefix("headless").split(), "--max_steps", 1, "--learning_rate", 0)
    model, tokenizer = plain("ckpt")
    ids = tokenizer("we we we we we we met met met to " * 3, return_tensors="pt")["input_ids"]
    each_masked = torch.eye(ids.shape[1], dtype=torch.bool)[1:-1]
    shares = model(torch.where(each_masked, tokenizer.mask_token_id, ids)).logits[each_masked].softmax(1).mean(0)
    assert_close(shares[tokenizer.convert_tokens_to_ids(["we", "met", "to"])], torch.tensor([0.6, 0.3, 0.1]), 0.06)


@pytest.mark.parametrize("optim", ["muon", "adamw_torch_fused"])
@pytest.mark.parametrize("new_vocabulary", [False, True])
def test_a_frozen_encoder_trains_only_after_its_steps_and_the_run_resumes(cli, train, optim, new_vocabulary):
    source = save_family("bert", "bert", **LAYERS)
    reshape = ["--num_layers", 2, *["--tokenizer_type", "wordpiece"] * new_vocabulary]
    cli.text(*train, source, *reshape, "--do_train", "false", "--output_dir", "start")
    flags = ["--max_steps", 4, "--save_steps", 1, "--save_total_limit", 4, "--learning_rate", 0.01, "--optim", optim]
    cli.text(*train, source, *reshape, *flags, "--freeze_encoder_steps", 2, "--warmup_steps", 0)
    start = load_file("start/model.safetensors")

    def changed(folder):
        tensors = load_file(f"{folder}/model.safetensors")
        return {name for name in start.keys() & tensors.keys() if not tensors[name].equal(start[name])}

    head = {name for name in start if name.startswith("cls.") and "decoder" not in name}
    assert {name for name in changed("ckpt/checkpoint-2") if "decoder" not in name} == head | {
        *[WORDS] * new_vocabulary
    }
    assert {WORDS, "bert.encoder.layer.0.output.dense.weight"} < changed("ckpt/checkpoint-3")
    cli.text("train", "--resume_from_checkpoint", "ckpt/checkpoint-1", "--output_dir", "again")
    assert_close(load_file("again/model.safetensors"), load_file("ckpt/model.safetensors"), 0)


def test_an_unrelated_tokenizer_and_a_prepared_folder_give_the_model_of_the_one_step_run(cli, train):
    source, vocabulary = save_family("roberta", "roberta"), ["--tokenizer_type", "wordpiece", "--vocab_size", 100]
    cli.text(*train, source, *vocabulary, "--max_steps", 2)
    cli.text(*train, source, "--tokenizer_name", "ckpt", "--max_steps", 2, "--output_dir", "named")
    cli.text("prepare", *train[1:7], train[-1], source, *vocabulary, "--output_dir", "prepared")
    cli.text("train", "--train_file", "prepared", "--save_as", "stock", "--max_steps", 2, "--output_dir", "later")
    for folder in ("named", "later"):
        assert_close(load_file(f"{folder}/model.safetensors"), load_file("ckpt/model.safetensors"), 0)


def test_an_extended_run_reports_the_loss_that_its_first_model_had(cli, train):
    flags = ["--tokenizer_type", "wordpiece", "--validation_split_percentage", 30, "--max_steps", 2]
    first = cli.json(*train, save_family("bert", "bert"), *flags)["by_file"]["held out"]
    extended = cli.json("train", "--resume_from_checkpoint", "true", "--max_steps", 4)["by_file"]["held out"]
    assert extended["before"] == first["before"] and extended["after"] != first["after"]


def test_the_card_names_the_source_and_its_licence_and_the_dropout_is_for_the_run_only(cli, train):
    source = save_family("bert", "public-model", hidden_dropout_prob=0.25)
    (source / "README.md").write_text("---\nlicense: <b>mit</b>\n---\n")
    for folder, flags in {"ckpt": [], "with-dropout": ["--dropout", 0.1]}.items():
        cli.text(*train, source, *flags, "--max_steps", 2, "--output_dir", folder)
    Path("labels.csv").write_text("text,label\n" + "".join(f"{text},{text[0]}\n" for text in SENTENCES[:9]))
    cli.text("finetune", "ckpt", "--train_file", "labels.csv", "--max_steps", 1)
    for folder, name in {"ckpt": "public-model", "finetuned": "ckpt"}.items():
        section = Path(folder, "README.md").read_text().partition("## Source model")[2].partition("##")[0]
        assert f"| {name} |" in section and "| <b>mit</b> |" in html.unescape(section) and "<b>" not in section
    assert json.loads(Path("ckpt/config.json").read_text())["hidden_dropout_prob"] == 0.25
    assert not load_file("ckpt/model.safetensors")[WORDS].equal(load_file("with-dropout/model.safetensors")[WORDS])


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("bert", "--num_layers 2", "keeps some of the model's 1 layers"),
        ("bert", "--vocab_size 150 --add_tokens 3", "add_tokens extends"),
        ("bert", "--do_lower_case true", "add --tokenizer_type"),
        ("bert", "--num_layers 1 --objective electra", "keeps its vocabulary"),
        ("esm", "--vocab_size 30", "add --tokenizer_type to replace it"),
        ("mpnet", "--tokenizer_type wordpiece", "MPNet takes id 1"),
    ],
)
def test_what_cannot_be_done_is_refused(cli, train, family, flags, cause):
    assert cause in cli.error(*train, save_family(family, family), *flags.split())


@pytest.mark.hub
def test_multilingual_minilm_trimmed_to_swahili_is_under_a_third_of_its_size(cli):
    name, corpus = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", shared_data("swahili-news.jsonl.gz")
    flags = ["--vocab_size", 30000, "--do_train", "false", "--do_eval", "false", "--save_as", "stock"]
    cli.text("train", "--model_name_or_path", name, "--train_file", corpus, *flags)
    old, new = plain(name, AutoModel), plain("ckpt", AutoModel)
    assert new[0].num_parameters() < old[0].num_parameters() / 3
    with xopen(corpus) as file:
        texts = [" ".join(json.loads(next(file))["text"].split()[:40]) for _ in range(8)]
    assert_close(outputs(*new, texts).last_hidden_state, outputs(*old, texts).last_hidden_state, 0)


@pytest.mark.hub
def test_straight_after_its_vocabulary_is_replaced_a_public_bert_uses_context(cli):
    files = ["--train_file", shared_data("pubmed-train.jsonl"), "--validation_file", shared_data("pubmed-test.jsonl")]
    flags = ["--tokenizer_type", "wordpiece", "--vocab_size", 4000, "--do_train", "false", "--max_eval_samples", 100]
    source = ["--model_name_or_path", "google/bert_uncased_L-2_H-128_A-2", "--text_column", "text"]
    result = cli.json("train", *source, *files, *flags)
    assert result["eval_blank_loss"] < result["eval_unigram_loss"] - 0.5 < math.log(4000)
