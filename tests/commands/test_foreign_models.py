"""A model from elsewhere is taken for what its files say, and a cache of its answers is its own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import make_tokenizer, twins
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from test_distill import in_its_own_folder, models, records, texts  # noqa: F401

import hf_pcgmlm as pcg
from hf_pcgmlm.commands.distill import command as stages
from hf_pcgmlm.finetuning.models import model_digest
from hf_pcgmlm.model.checkpoint import Checkpoint
from pcgmlm_runtime.decoding import spread_over_parts

PAIRS = [{"text": text, "text_pair": text[3:]} for text in texts(400, 1)]


def saved(folder, kind, **settings):
    model = twins(kind, torch.float32, **settings)[1]
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return model


def edit(path, **changes):
    """A value of None removes its key."""
    settings = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({name: value for name, value in settings.items() if value is not None}))


def as_from_elsewhere(source, folder, **changes):
    shutil.copytree(source, folder)
    edit(f"{folder}/config.json", pcgmlm_window=None, pcgmlm_columns=None, label2id=None, **changes)
    return folder


@pytest.fixture
def distill(models):  # noqa: F811
    def run(teacher, data=None, **options):
        options = {"student": models("student"), "max_steps": 2, "overwrite_output_dir": True, **options}
        return pcg.distill(teacher, unlabelled_dataset=data or texts(400, 1), cache_dir="cache", **options)

    return run


@pytest.fixture
def embedder():
    saved("encoder", "BertModel")
    SentenceTransformer("encoder").save("embedder")
    return "embedder"


@pytest.mark.parametrize(
    ("file", "content", "name"),
    [
        ("config_setfit.json", "{}", "SetFit"),
        ("model_head.pkl", "", "SetFit"),
        ("config_sentence_transformers.json", '{"model_type": "SparseEncoder"}', "SPLADE"),
        ("modules.json", '[{"path": "1_Pooling", "type": "pylate.models.Dense.Dense"}]', "ColBERT"),
    ],
)
def test_what_is_no_dense_embedder_is_refused_by_name(cli, embedder, corpus, file, content, name):
    Path(embedder, file).write_text(content)
    commands = [["distill", embedder, "--unlabelled_file", corpus], ["predict", embedder, corpus]]
    commands.append(["export", embedder, "out", "--format", "onnx"])
    if name == "SetFit":
        commands += [["export", embedder, "out"], ["eval", embedder, corpus]]
        commands.append(["train", "--model_name_or_path", embedder, "--train_file", corpus])
    assert all(name in cli.error(*command) for command in commands) and not Path("out").exists()


def test_a_question_answering_model_is_not_sent_to_finetune(cli, corpus):
    saved("qa", "BertForQuestionAnswering")
    for command in (["predict", "qa", corpus], ["eval", "qa", corpus], ["distill", "qa", "--unlabelled_file", corpus]):
        assert "a question-answering model" in (message := cli.error(*command)) and "finetune" not in message


def test_a_reranker_with_a_zero_bias_teaches_on_both_texts_of_unlabelled_pairs(distill, monkeypatch):
    model = saved("reranker", "BertForSequenceClassification", num_labels=1)
    model.classifier.bias.data.zero_()
    model.classifier.weight.data *= 30
    model.config.sentence_transformers = {"activation_fn": "torch.nn.modules.linear.Identity"}
    model.save_pretrained("reranker")
    distill("reranker", PAIRS)
    assert (
        transformers.AutoConfig.from_pretrained("distilled").sentence_transformers == model.config.sentence_transformers
    )
    cached = torch.cat([x for path in Path("cache").glob("*/*/*.safetensors") for x in load_file(path).values()])
    batch = make_tokenizer()(*zip(*map(dict.values, PAIRS), strict=True), return_tensors="pt")
    assert (cached[:, None] - model.eval()(**batch).logits.T).abs().min(1).values.max() < 1e-3
    with pytest.raises(pcg.UsageError, match="no column 'text_pair'"):
        pcg.predict("distilled", ["w5"])


def test_an_inference_model_is_refused_on_single_texts(distill, models):  # noqa: F811
    nli = as_from_elsewhere(
        models("classes"), "nli", id2label=dict(enumerate(["entailment", "neutral", "contradiction"]))
    )
    with pytest.raises(pcg.UsageError, match="the teacher takes pairs"):
        distill(nli)
    with pytest.raises(pcg.UsageError, match="no column 'text_pair'"):
        pcg.predict(nli, ["w5"])
    assert distill(nli, PAIRS)["taught_texts"]


def test_one_answer_for_all_taught_texts_is_refused_though_a_later_text_has_another(distill, models, monkeypatch):  # noqa: F811
    same, other = texts(1500, 1)[::3], texts(2, 1)[1]
    monkeypatch.setattr("hf_pcgmlm.commands.distill.data.shuffled", list)
    monkeypatch.setattr(stages.Progress, "seconds_left", lambda self: 0.0)
    with pytest.raises(pcg.UsageError, match="gives all of 256 texts .* the answer a,"):
        distill(models("classes"), [*same, other])


def test_a_regression_that_gives_one_value_is_refused(distill):
    model = saved("constant", "BertForSequenceClassification", num_labels=1)
    model.classifier.weight.data *= 1e-6
    model.save_pretrained("constant")
    with pytest.raises(pcg.UsageError, match="the teacher gives all of"):
        distill("constant")


def test_labels_that_a_model_does_not_know_are_refused_with_a_remedy_that_works(distill, models):  # noqa: F811
    generic = as_from_elsewhere(models("classes"), "generic", id2label={i: f"LABEL_{i}" for i in range(3)})
    with pytest.raises(pcg.UsageError, match="knows none of these labels"):
        distill(generic, eval_dataset=records("classes", 30, 2))
    unmarked = as_from_elsewhere(models("several"), "unmarked", problem_type=None)
    with pytest.raises(pcg.UsageError, match='set "problem_type" in its config.json'):
        pcg.evaluate_classifier(unmarked, records("several", 30, 2))
    edit("unmarked/config.json", problem_type="multi_label_classification")
    assert pcg.evaluate_classifier(unmarked, records("several", 30, 2))["eval_micro_f1"] > 0.9


def test_distill_warns_of_unknown_tokens_and_of_a_student_that_learnt_nothing(distill, models):  # noqa: F811
    result = distill(models("classes"), [f"{text} ωω ψψ" for text in texts(400, 1)], learning_rate=1e-9)
    assert [whose for whose in ("teacher", "student") if f"for the {whose}, " in str(result["warnings"])] == [
        "teacher",
        "student",
    ]
    assert "against its teacher, the student" in result["learning_warnings"][0]
    assert "**Warning.** against its teacher" in Path("distilled/README.md").read_text()


def test_all_that_decides_an_embedders_vectors_is_in_its_digest(embedder):
    digests = [model_digest(Checkpoint.open(embedder))]
    Path(embedder, "README.md").write_text("Another card.")
    assert model_digest(Checkpoint.open(shutil.copytree(embedder, "moved"))) == digests[0]
    for file, changes in {
        "1_Pooling/config.json": {"pooling_mode": "cls"},
        "config_sentence_transformers.json": {"prompts": {"query": "w5 "}, "default_prompt_name": "query"},
        "sentence_bert_config.json": {"max_seq_length": 4},
    }.items():
        edit(Path(embedder, file), **changes)
        digests.append(model_digest(Checkpoint.open(embedder)))
    assert len(set(digests)) == 4


@pytest.mark.parametrize("opened", [Checkpoint.open, Checkpoint])
def test_an_adapters_digest_follows_its_base_model(opened):
    model = saved("base", "BertForSequenceClassification")
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    get_peft_model(base, LoraConfig(task_type="SEQ_CLS")).save_pretrained("adapter")
    before = model_digest(opened("adapter"))
    assert model_digest(opened("adapter")) == before
    model.bert.embeddings.word_embeddings.weight.data[7] += 1
    model.save_pretrained("base")
    assert model_digest(opened("adapter")) != before


def test_labels_in_a_reduced_precision_are_never_taken_for_float32_ones(distill, models, monkeypatch):  # noqa: F811
    def cached(pattern):
        return sum(len(load_file(path)) for path in Path("cache/pcgmlm").glob(f"labels-*/{pattern}.safetensors"))

    for precision, in_float32 in {"int8": 40, "float32": 400}.items():
        monkeypatch.setattr(stages.Labeller, "fastest_precision", lambda *_, precision=precision: precision)
        assert distill(models("classes"))["teacher_precision"] == precision
        assert (cached("*"), cached("int8/*")) == (in_float32, 360)


def test_an_old_taggers_list_of_names_reaches_no_model_that_is_made_from_it():
    """The teacher labels whole words by their first characters, as a tagger of version 0.3.0 does."""
    tokenizer, names = make_tokenizer(110), ["欧阳修", "王小"]
    tokenizer.add_tokens([*"欧阳修王小在京住院了"])
    model = twins("BertForTokenClassification", torch.float32, id2label=dict(enumerate(["O", "B-PER", "I-PER"])))[1]
    tokenizer.save_pretrained("old")
    firsts, optimizer = tokenizer.convert_tokens_to_ids(["欧", "王"]), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100):
        ids = torch.randint(110, 120, (32, 24))
        ids[:, 0] = tokenizer.cls_token_id
        model(ids, labels=torch.isin(ids, torch.tensor(firsts)).long()).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    model.config.pcgmlm_words = {"lexicon": " ".join(names)}
    model.save_pretrained("old")
    rng = np.random.default_rng(0)
    raw = ["".join(rng.choice([*names, *"在京住院了"], 7)) for _ in range(500)]
    assert [each["text"] for each in pcg.predict("old", ["在欧阳修了"])[0]["entities"]] == ["欧阳修"]
    pcg.distill("old", unlabelled_dataset=raw, student="old", max_steps=200, learning_rate=0.01)
    assert [each["text"] for each in pcg.predict("distilled", ["在欧阳修了王小"])[0]["entities"]] == names
    pcg.pretrain(model_name_or_path="old", train_dataset=raw, max_steps=1, max_seq_length=16)
    assert not any("lexicon" in Path(folder, "config.json").read_text() for folder in ("distilled", "ckpt"))


def test_a_words_parts_make_up_the_same_entities_in_a_scheme_with_end_marks():
    names = ["O", "B-X", "I-X", "E-X", "S-X"]
    logits = 5.0 * np.eye(5)[[4, 0, 1, 3, 4]]
    found = spread_over_parts(logits, np.array([3, 2, 2, 2, 1]), names).argmax(-1)
    assert [names[i][0] for i in found] == list("BIEOOBIIES")
