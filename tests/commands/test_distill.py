import json
import random
import re
from pathlib import Path

import pytest
import torch
import transformers
from helpers import launcher, make_tokenizer, run_python, small_model
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

import hf_pcgmlm
from hf_pcgmlm import PCGBertForSequenceClassification, UsageError, distill, finetune, predict
from hf_pcgmlm.commands.distill import command as stages
from hf_pcgmlm.commands.distill import labeller as labels
from hf_pcgmlm.commands.distill.choosing import marked_like, markers_of, variants_of
from hf_pcgmlm.commands.distill.data import HeldOut, cut_pieces, likest_first, read_sentences, sentences_of
from hf_pcgmlm.commands.distill.embedder import Embedder
from hf_pcgmlm.commands.distill.labeller import quantize
from hf_pcgmlm.data.tokenizing.kinds import SPECIALS
from hf_pcgmlm.options.base import ReadOptions
from hf_pcgmlm.readers.documents import ReadCounts
from hf_pcgmlm.readers.labelled.examples import Example
from hf_pcgmlm.readers.sources import file_parts
from hf_pcgmlm.tasks import task_named
from hf_pcgmlm.training.devices import cpu_has_bfloat16

LEARN = {"max_steps": 120, "learning_rate": 0.005, "budget": "10m"}


def texts(count, seed):
    """The first word decides a text's label, and each word its own tag."""
    rng = random.Random(seed)
    return [" ".join([f"w{5 + i % 3}", *(f"w{rng.randrange(10, 20)}" for _ in range(6))]) for i in range(count)]


def kind(text):
    return int(text[1]) - 5


def tags(text):
    return ["B-X" if word in ("w10", "w11") else "O" for word in text.split()]


RECORDS = {
    "classes": lambda text: {"text": text, "label": "abc"[kind(text)]},
    "several": lambda text: {"text": text, "label": [["a"], ["a", "b"], []][kind(text)]},
    "numbers": lambda text: {"text": text, "label": 1000.5 + 200 * kind(text)},
    "tags": lambda text: {"tokens": text.split(), "tags": tags(text)},
    "pairs": lambda text: {"text": text, "text_pair": text[3:], "label": "abc"[kind(text)]},
}
METRICS = {"classes": "accuracy", "several": "micro_f1", "numbers": "pearson", "tags": "entity_f1", "pairs": "accuracy"}


def records(task, count, seed):
    return [RECORDS[task](text) for text in texts(count, seed)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Makes a teacher for a task. The student's tokenizer splits each word into characters, unlike the teachers'."""
    root = tmp_path_factory.mktemp("models")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "w", *(f"##{digit}" for digit in range(10))]
    pieces += [f"##{number}" for number in range(12, 20)]
    other = transformers.BertTokenizer(vocab={piece: i for i, piece in enumerate(pieces)})
    for name, tok in {"base": make_tokenizer(), "student": other}.items():
        model = small_model(initializer_range=0.06, vocab_size=len(tok))
        hf_pcgmlm.init_neighbours(model).save_pretrained(root / name) if name == "student" else model.save_pretrained(
            root / name
        )
        tok.save_pretrained(root / name)

    def model(name):
        if not (root / name).exists():
            options = {"max_steps": 80, "learning_rate": 0.005, "output_dir": root / name}
            finetune(root / "base", train_dataset=records(name, 300, 0), **options)
        return root / name

    return model


@pytest.fixture
def labelled(monkeypatch):
    """The texts that a teacher labels for its cache."""
    seen, call = [], labels.TeacherLabels.__call__

    def recording(self, examples):
        seen.extend(each.text for each in examples if not self.has([each]))
        return call(self, examples)

    monkeypatch.setattr(labels.TeacherLabels, "__call__", recording)
    return seen


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("task", RECORDS)
def test_a_student_with_another_tokenizer_learns_each_task_without_labels(models, task):
    unlabelled = [{k: v for k, v in x.items() if k != "label"} for x in records(task, 600, 1)]
    unlabelled = unlabelled if task == "pairs" else texts(600, 1)
    options = {"student": models("student"), "eval_dataset": records(task, 60, 2), **LEARN}
    result, metric = distill(models(task), unlabelled_dataset=unlabelled, **options), METRICS[task]
    assert min(result[f"eval_{metric}"], result["agreement"][metric]) > 0.95 and result["train_examples"] == 0
    assert hf_pcgmlm.evaluate_classifier("distilled", records(task, 60, 2))[f"eval_{metric}"] == pytest.approx(
        result[f"eval_{metric}"]
    )
    teacher, student = (json.loads(Path(each, "config.json").read_text()) for each in (models(task), "distilled"))
    assert student["id2label"] == teacher["id2label"] and student["model_type"] == "bert"
    if task == "numbers":
        assert predict("distilled", ["w7 w10 w11 w12 w13 w14 w15"])[0]["score"] == pytest.approx(1400.5, abs=40)
    if task == "tags":
        found = transformers.pipeline("token-classification", "distilled", aggregation_strategy="first")(
            "w5 w12 w11 w13"
        )
        assert [(each["start"], each["end"]) for each in found] == [(7, 10)]
        _, loading = transformers.AutoModelForTokenClassification.from_pretrained("distilled", output_loading_info=True)
        assert not any(loading.values())


@pytest.mark.parametrize("student", ["new", "given"])
def test_an_embedders_student_has_its_similarities_in_sentence_transformers(models, student):
    """The words come in groups of four synonyms, which only the teacher can reveal."""
    encoder, rng = small_model(hf_pcgmlm.PCGBertModel), random.Random(0)
    embeddings = encoder.get_input_embeddings().weight.data
    embeddings[8:] = embeddings[8::4].repeat_interleave(4, 0)[: len(embeddings) - 8]
    encoder.embeddings.position_embeddings.weight.data.zero_()  # random ones would mostly encode a text's length
    encoder.save_pretrained("encoder")
    make_tokenizer().save_pretrained("encoder")
    SentenceTransformer("encoder").save("teacher")
    words = make_tokenizer().convert_ids_to_tokens(range(8, len(embeddings)))
    every = [" ".join(rng.sample(words, 6)) for _ in range(1900)]
    ones, others, unlabelled = every[:200], every[200:400], every[400:]

    def vectors(folder):
        return SentenceTransformer(folder).encode(ones + others, convert_to_tensor=True)

    teachers = vectors("teacher")  # their mean, which is most of each, tells no texts apart
    similar = torch.cosine_similarity(*(teachers - teachers.mean(0)).chunk(2))
    pairs = [{"text": a, "text_pair": b, "label": x} for a, b, x in zip(ones, others, similar.tolist(), strict=True)]
    options = {**LEARN, "student": models("base"), "max_steps": 150} if student == "given" else {"max_steps": 150}
    result = distill("teacher", unlabelled_dataset=unlabelled, eval_dataset=pairs, **options)
    shared = torch.tensor([len({*each["text"].split()} & {*each["text_pair"].split()}) for each in pairs])
    found = [torch.cosine_similarity(*each.chunk(2)) for each in (vectors("distilled"), teachers)]
    *correlations, control = torch.corrcoef(torch.stack([similar, *found, shared]))[0, 1:].tolist()
    reported = [result[name]["scores"]["eval_pearson"] for name in ("student", "teacher")]
    assert reported == pytest.approx(correlations, abs=1e-4)
    centred = torch.cosine_similarity(*(vectors("distilled") - teachers.mean(0)).chunk(2))  # it has the teacher's mean
    assert torch.corrcoef(torch.stack([similar, centred]))[0, 1] > 0.7 and control < 0.35
    assert result["agreement"]["pearson"] > {"new": 0.65, "given": 0.7}[student]
    repeated = SentenceTransformer("distilled").encode([" ".join([words[i]] * 6) for i in (0, 1, 4)])
    first, synonym, unrelated = torch.nn.functional.normalize(torch.tensor(repeated) - teachers.mean(0))
    assert first @ synonym > 0.9 and first @ unrelated < 0.8
    assert "SentenceTransformer(" in Path("distilled/README.md").read_text()


@pytest.mark.slow
def test_the_command_makes_a_student_with_the_teachers_tokenizer_and_reports_it(cli, models):
    Path("raw.txt").write_text("\n".join(texts(1500, 1)))
    Path("dev.jsonl").write_text("\n".join(map(json.dumps, records("tags", 60, 2))))
    out = cli.text(
        "distill",
        models("tags"),
        "--unlabelled_file",
        "raw.txt",
        "--validation_file",
        "dev.jsonl",
        "--budget",
        "40s",
        "--max_steps",
        60,
    )
    assert all(words in out for words in ("Agreement with the teacher", "texts per second", "parameters", "entity F1"))
    assert re.search(r"entity F1, on 60 examples .*\([\d.]+ to [\d.]+\) .*\([\d.]+ to [\d.]+\)", out)
    card = ModelCard.load("distilled/README.md")
    assert "model-labelled by tags" in card.text and "| licence |" in card.text and "--budget 40s" in card.text
    assert str(models("tags")) not in card.content
    assert [x["text"] for x in predict("distilled", ["w5 w12 w11 w13"])[0]["entities"]] == ["w11"]
    _, loading = transformers.AutoModelForTokenClassification.from_pretrained("distilled", output_loading_info=True)
    assert not any(loading.values())
    assert transformers.AutoTokenizer.from_pretrained("distilled").get_vocab() == make_tokenizer().get_vocab()
    assert not [*Path("distilled").rglob("checkpoint-*"), *Path("distilled").glob(".*")]
    assert "already holds a model" in cli.error("distill", models("tags"), "--unlabelled_file", "raw.txt")


def test_scored_texts_are_never_labelled_and_a_second_student_needs_no_labelling(models, labelled):
    scored, raw = records("classes", 60, 2), texts(600, 1)
    copies = [each["text"].upper().replace(" ", " ,  ") for each in scored]
    options = {"student": models("student"), "max_steps": 2, "cache_dir": "cache", "test_dataset": scored}
    options |= {"unlabelled_dataset": raw + copies, "train_dataset": records("classes", 30, 3) + scored[:5]}
    result = distill(models("classes"), **options)
    assert sorted(labelled) == sorted(set(raw)) and result["train_examples"] == 30
    assert result["taught_texts"] + result["held_out_texts"] == len(set(raw))
    distill(models("classes"), **options, seed=1, output_dir="second")
    assert len(labelled) == len(set(raw))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("stage", ["labelling", "learning"])
def test_an_interrupted_run_continues_to_the_same_student(models, labelled, monkeypatch, stage):
    options = {"student": models("student"), "unlabelled_dataset": texts(900, 1), "max_steps": 12, "save_steps": 4}
    monkeypatch.setattr(stages.Labeller, "fastest_precision", lambda *_: "float32")  # which depends on the clock
    distill(models("tags"), **options, cache_dir="one", output_dir="whole")
    count, save = len(labelled), stages.Progress.save

    def dying(self, **results):
        save(self, **results)
        if not results and ("taught_texts" in self.done) == (stage == "learning"):
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(stages.Progress, "save", dying)
        distill(models("tags"), **options, cache_dir="two")
    if stage == "learning":
        with pytest.raises(UsageError, match="unfinished run in which the teacher is another"):
            distill(models("classes"), **options, cache_dir="two")
    distill(models("tags"), **options, cache_dir="two")
    assert len(labelled) == 2 * count
    torch.testing.assert_close(
        *(load_file(f"{each}/model.safetensors") for each in ("whole", "distilled")), rtol=0, atol=0
    )


@pytest.fixture
def embedder():
    small_model(hf_pcgmlm.PCGBertModel).save_pretrained("encoder")
    make_tokenizer().save_pretrained("encoder")
    SentenceTransformer("encoder").save("teacher")


@pytest.mark.parametrize("normalizes", [True, False])
def test_a_new_embedder_shares_its_teachers_space_and_prompts_also_for_words_that_it_never_met(cli, normalizes):
    encoder, rng = small_model(hf_pcgmlm.PCGBertModel), random.Random(0)
    encoder.embeddings.position_embeddings.weight.data.zero_()
    embeddings = encoder.get_input_embeddings().weight.data
    embeddings[50] = embeddings[20]  # a synonym, which is not in the text
    encoder.save_pretrained("encoder")
    make_tokenizer().save_pretrained("encoder")
    usage = {"prompts": {"query": "w5 w6 "}, "similarity_fn_name": "cosine" if normalizes else "dot"}
    teacher = SentenceTransformer("encoder", **usage)
    teacher.append(Normalize()) if normalizes else None
    teacher.save("teacher")
    every = [" ".join(f"w{rng.randrange(8, 45)}" for _ in range(7)) for _ in range(1100)]
    distill("teacher", unlabelled_dataset=every[100:], size="tiny", num_layers=1, max_steps=200, use_cpu=True)

    student, new = SentenceTransformer("distilled"), every[:100]
    assert (student.prompts["query"], student.similarity_fn_name) == ("w5 w6 ", usage["similarity_fn_name"])
    own, index = (each.encode(new, prompt_name="query", convert_to_tensor=True) for each in (student, teacher))
    assert torch.cdist(own, index).argmin(1).tolist() == list(range(100))
    assert (own - index).square().sum() < 0.2 * (index - index.mean(0)).square().sum()
    word, synonym, other = student.encode(["w20 w9", "w50 w9", "w21 w9"], convert_to_tensor=True)
    assert torch.dist(word, synonym) < 0.25 * torch.dist(word, other)
    assert ModelCard.load("distilled/README.md").data.library_name == "sentence-transformers"


def test_a_large_vocabulary_is_trimmed_and_the_student_has_no_word_of_the_text(cli, embedder, monkeypatch):
    monkeypatch.setattr("hf_pcgmlm.commands.distill.inheriting._MOST_EMBEDDING_PARAMETERS", 0)
    monkeypatch.setattr("hf_pcgmlm.commands.distill.inheriting._FEWEST_TOKENS", 30)
    private = [f"{text} Lovelace" for text in texts(300, 1)]
    tokenizer = distill("teacher", unlabelled_dataset=private, max_steps=2, gradient_checkpointing=True).tokenizer
    assert len(tokenizer) <= 30 and {"w5", "w19"} <= tokenizer.get_vocab().keys() <= make_tokenizer().get_vocab().keys()


@pytest.mark.parametrize(("room", "size", "width"), [(100, None, 256), (12, None, 160), (12, "mini", 256)])
def test_an_embedder_is_narrower_where_that_keeps_more_of_its_texts_tokens(embedder, monkeypatch, room, size, width):
    monkeypatch.setattr("hf_pcgmlm.commands.distill.inheriting._MOST_EMBEDDING_PARAMETERS", room * 256)
    distill("teacher", unlabelled_dataset=texts(300, 1), max_steps=2, size=size, num_layers=1)
    assert SentenceTransformer("distilled")[1].get_embedding_dimension() == width


@pytest.mark.parametrize(("pooling", "has_kernels"), [("mean", True), ("lasttoken", False)])
def test_an_embedder_labels_in_bfloat16_as_sentence_transformers_does(embedder, pooling, has_kernels):
    """The texts have their prompts already, so the default one must not be added."""
    if not cpu_has_bfloat16():
        pytest.skip("this processor has no bfloat16")
    encoder = SentenceTransformer("encoder")[0]
    usage = {"prompts": {"query": "w40 w41 w42 "}, "default_prompt_name": "query"}
    oracle = SentenceTransformer(modules=[encoder, Pooling(encoder.get_embedding_dimension(), pooling)], **usage)
    oracle.save("teacher")
    examples = [Example("", text, None, "") for text in texts(20, 1)]
    teacher = Embedder("teacher", torch.device("cpu")).in_precision("bfloat16", examples)
    assert teacher.precision == "bfloat16" and (teacher.kernels is not None) == has_kernels
    found = torch.stack([each.logits for each in teacher.outputs(examples)])
    expected = oracle.encode(texts(20, 1), prompt="", convert_to_tensor=True, device="cpu")
    assert (found - expected).square().mean() < 0.01 * expected.var(0).mean()


def test_an_interrupted_embedder_continues_to_the_same_student(embedder, monkeypatch):
    options = {"unlabelled_dataset": texts(300, 1), "max_steps": 8, "save_steps": 4, "cache_dir": "cache"}
    distill("teacher", **options, output_dir="whole")

    def dying(self, *_, **__):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(stages.Progress, "on_save", dying)
        distill("teacher", **options)
    assert any(Path("distilled").glob("checkpoint-*"))
    distill("teacher", **options)
    for name in ("model.safetensors", "2_Dense/model.safetensors"):
        torch.testing.assert_close(*(load_file(f"{each}/{name}") for each in ("whole", "distilled")), rtol=0, atol=0)


@pytest.mark.parametrize("task", ["classes", "tags"])
def test_vocab_size_gives_the_student_the_words_of_the_text(models, task):
    private = [f"{text} lovelace" for text in texts(400, 1)]
    options = {"eval_dataset": records(task, 60, 2), "num_layers": 1, "max_steps": 60, "vocab_size": 300}
    result = distill(models(task), unlabelled_dataset=private, **options)
    assert transformers.AutoTokenizer.from_pretrained("distilled").tokenize("w5 lovelace") == ["w5", "lovelace"]
    assert result[f"eval_{METRICS[task]}"] > 0.9
    with pytest.raises(UsageError, match="vocab_size are for a new student"):
        distill(models(task), unlabelled_dataset=private, vocab_size=300, student=models("base"), output_dir="other")


def test_a_token_that_the_teacher_lacks_starts_from_the_mean_of_its_pieces():
    def tokenizer(*tokens):
        return transformers.BertTokenizer(vocab={token: i for i, token in enumerate([*SPECIALS, *tokens])})

    model = small_model(PCGBertForSequenceClassification)
    teacher = labels.Labeller(model, tokenizer("a", "card", "##iac"), task_named("single_label_classification"), False)
    own = model.get_input_embeddings().weight.detach()
    expected = torch.vstack([own[:5], own[6:8].mean(0), own[5]])
    torch.testing.assert_close(teacher.token_vectors(tokenizer("cardiac", "a")), expected)


def test_a_new_student_of_pairs_starts_with_heads_that_find_a_word_in_the_other_text(models):
    unlabelled = [{"text": x["text"], "text_pair": x["text_pair"]} for x in records("pairs", 400, 1)]
    distill(models("pairs"), unlabelled_dataset=unlabelled, num_layers=1, max_steps=1, learning_rate=1e-9)
    student = transformers.AutoModel.from_pretrained("distilled", attn_implementation="eager")
    words = [f"w{i}" for i in range(20, 32)]
    inputs = transformers.AutoTokenizer.from_pretrained("distilled")(*[" ".join(words)] * 2, return_tensors="pt")
    weights, ids = student(**inputs, output_attentions=True).attentions[0][0], inputs["input_ids"][0]
    is_copy = (ids[:, None] == ids) & ~torch.eye(len(ids), dtype=torch.bool)
    on_copies = (weights * is_copy).sum(-1)[:, is_copy.any(1)].mean(1)
    assert (on_copies[2:] > 0.5).all() and (on_copies[:2] < 0.01).all()


@pytest.mark.parametrize("task", ["classes", "several", "numbers", "pairs"])
def test_a_new_student_learns_each_task_and_opens_in_transformers(models, task):
    unlabelled = [{k: v for k, v in x.items() if k != "label"} for x in records(task, 400, 1)]
    result = distill(
        models(task), unlabelled_dataset=unlabelled, eval_dataset=records(task, 60, 2), num_layers=1, max_steps=40
    )
    assert result[f"eval_{METRICS[task]}"] > 0.95
    _, loading = transformers.AutoModelForSequenceClassification.from_pretrained("distilled", output_loading_info=True)
    assert not any(loading.values())


def test_a_new_student_knows_a_synonym_that_it_never_met(models):
    teacher = transformers.AutoModelForTokenClassification.from_pretrained(models("tags"))
    embeddings = teacher.get_input_embeddings().weight.data
    embeddings[50] = embeddings[11]
    distill(teacher, unlabelled_dataset=texts(400, 1), num_layers=1, max_steps=40)
    assert [x["text"] for x in predict("distilled", ["w5 w12 w50 w13 w14 w15 w16"])[0]["entities"]] == ["w50"]


@pytest.mark.distributed
def test_two_processes_share_the_labelling_and_the_learning(models):
    Path("raw.txt").write_text("\n".join(texts(900, 1)))
    flags = ["--num_layers", 1, "--max_steps", 40, "--cache_dir", "cache"]
    out = run_python(
        *launcher(), "-m", "hf_pcgmlm", "distill", models("tags"), "--unlabelled_file", "raw.txt", *flags, "--json"
    )
    result = json.loads(out)
    assert result["agreement"]["entity_f1"] > 0.95 and result["plan"]["device"] == "2 x cpu"
    cached = [name for path in Path("cache").rglob("*.safetensors") for name in load_file(path) if "." not in name]
    assert len(cached) - cached.count("axes") == len(set(texts(900, 1)))


def test_a_task_on_pairs_gets_variants_of_its_labelled_examples(models, labelled):
    options = {"unlabelled_dataset": texts(300, 1), "student": models("student"), "max_steps": 2, "budget": "1s"}
    result = distill(models("pairs"), train_dataset=records("pairs", 300, 0), cache_dir="cache", **options)
    assert result["taught_texts"] > 0 and {text[:2] for text in labelled} == {"w5", "w6", "w7"}
    with pytest.raises(UsageError, match="the teacher takes pairs"):
        distill(models("pairs"), output_dir="other", **options)


def test_variants_take_words_that_follow_the_same_word_and_keep_markers():
    given = [Example("", f"the {word} << c GENE 7 {word}s", None, "x") for word in ("cat", "dog", "hen")]
    assert markers_of(given, [Example("", "the c 7", None, "")]) == {"<<", "GENE"}
    variants = variants_of(given, {"<<", "GENE"})
    found = {next(variants).text for _ in range(300)}
    assert found == {f"the {a} << c GENE 7 {b}s" for a in ("cat", "dog", "hen") for b in ("cat", "dog", "hen")}


@pytest.mark.parametrize(
    "marks", [("<< ", " >>", "[[ ", " ]]"), ("<e1>", "</e1>", "<e2>", "</e2>"), ("@ ", " @", "# ", " #")]
)
def test_the_labelled_entities_are_marked_in_raw_text_also_where_markers_touch_other_signs(marks):
    def examples(*texts):
        return [Example("", text.format(*marks), None, "") for text in texts]

    given = examples("A drug ({}aspirin{}) blocks {}COX-1{}.", "The anti-{}tumour factor{}-like {}c++{}, too.")
    raw = examples(
        "Does c++ (a drug) bind aspirin, or aspirins?",
        "Only COX-1 is here, and COX-1.",
        "A tumour factor-like COX-1 blocks. The anti, too.",
    )
    markers = markers_of(given, raw)
    assert markers == set(map(str.strip, marks))
    assert list(marked_like(given, markers, raw)) == examples(
        "Does {}c++{} (a drug) bind {}aspirin{}, or aspirins?",
        "A {}tumour factor{}-like {}COX-1{} blocks. The anti, too.",
    )


def test_entities_are_marked_in_a_script_without_spaces():
    given, raw = ([Example("", text, None, "")] for text in ("<e>北京</e>很大", "他在北京工作"))
    assert [each.text for each in marked_like(given, {"<e>", "</e>"}, raw)] == ["他在<e>北京</e>工作"]


def test_punctuation_is_no_marker():
    given = [Example("", text, None, "") for text in ("Who wrote it ?", "When was that ?")]
    assert markers_of(given, [Example("", "It was written then.", None, "")]) == set()


def test_a_task_with_marked_entities_is_taught_on_marked_text_alone(models, labelled):
    def marked(text):
        words = text.split()
        return "{} (<< {} >>) {} [[ {} ]], {} {} {}".format(*words)

    given = [{**each, "text": marked(each["text"])} for each in records("classes", 300, 0)]
    raw = [f"{text} (in raw text)" for text in texts(300, 1)]
    options = {"student": models("student"), "max_steps": 2, "budget": "1s", "cache_dir": "cache"}
    distill(models("classes"), unlabelled_dataset=raw, train_dataset=given, **options)
    assert all("<< w" in text and "[[ w" in text for text in labelled) and any("raw text" in text for text in labelled)


def test_what_could_teach_nothing_is_refused_and_leaves_no_folder(models):
    small_model(PCGBertForSequenceClassification).save_pretrained("fresh")
    make_tokenizer().save_pretrained("fresh")
    damaged = transformers.AutoModelForTokenClassification.from_pretrained(models("tags"))
    damaged.get_input_embeddings().weight.data[10:] = torch.nan
    damaged.save_pretrained("damaged")
    make_tokenizer().save_pretrained("damaged")
    cases = [
        ("damaged", {}, "the teacher's outputs are not finite"),
        (models("base"), {}, "is not a classifier, so it needs examples"),
        ("fresh", {}, "the head of fresh was never trained"),
        (models("classes"), {"unlabelled_dataset": texts(50, 1)}, "gives only 50 distinct texts"),
        (models("classes"), {"unlabelled_dataset": texts(1500, 1)[::3]}, "gives all of .* the answer a,"),
        (
            models("classes"),
            {"train_dataset": [{"text": "w5", "label": k} for k in "az"]},
            "the teacher has no label 'z'",
        ),
        (models("classes"), {"problem_type": "regression"}, "does not take problem_type"),
    ]
    for teacher, options, message in cases:
        with pytest.raises(UsageError, match=message):
            distill(teacher, **{"unlabelled_dataset": texts(600, 1), **options})
        assert not Path("distilled").exists()


def test_documents_are_cut_into_sentences_or_pieces_of_the_labelled_length():
    sentences = [
        "It was found in E. coli in the year 1950.",
        "Does it occur in any other species?",
        "這是一個很長的句子。",
    ]
    assert sentences_of(f"Results\n{sentences[0]} {sentences[1]}  {sentences[2]}") == ["Results", *sentences]
    assert list(cut_pieces([["Results", *sentences], ["Fine."]], [])) == [*sentences, "Fine."]
    assert list(cut_pieces([["It broke.", "Help!"]], [9], longest_whole=20)) == ["It broke. Help!"]
    assert list(cut_pieces([sentences[:2] * 2], [80])) == [" ".join(sentences[:2])] * 2


def test_a_held_out_sentence_is_recognized_however_it_was_tokenized_or_embedded():
    words = "The X - ray showed a mass in the left lung ( p < 0 . 05 ) ."
    held_out = HeldOut([Example("", words.split(), None, ""), Example("", "<< Aspirin >> helps.", "A second text", "")])
    same = ["We saw that the x-ray showed a mass in the left lung (p<0.05), too.", "Aspirin helps!", "a second text."]
    assert all(text in held_out for text in same)
    assert not any(text in held_out for text in ["The X-ray showed nothing.", "Aspirin", ""])


def test_a_held_out_sentence_is_recognized_by_its_letters_wherever_it_stands():
    sentences = ["I do n't know why .", "where is my card", "Thanks !", "我不知道为什么"]
    held_out = HeldOut([Example("", each.split(), None, "") for each in sentences])
    same = [
        "I don't know why.",
        "Q-0017\tWhere is my card?",
        "17 a3f9 thanks",
        "编号七：我不知道为什么。",
        "So where is my card now",
    ]
    assert [text for text in same if text not in held_out] == []
    others = ["I don't know.", "Where is my cardigan?", "Thanks to the new road, the trip takes an hour."]
    assert [text for text in others if text in held_out] == []


def test_a_corpus_beyond_the_budget_is_sampled_from_all_over_without_being_read_whole(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"This is document number {i}.\n" for i in range(100_000)))
    counts = ReadCounts()
    found = read_sentences(file_parts(tmp_path / "a.txt", ReadOptions()), None, HeldOut([]), 30_000, 500_000, counts)
    numbers = [int(sentences[0].split()[-1][:-1]) for sentences in found]
    assert 900 < len(found) < 1200 and counts.documents < 25_000 and min(numbers) < 20_000 and max(numbers) > 80_000


def test_int8_is_close_to_float32_despite_an_outlier_channel():
    torch.manual_seed(0)
    model, x = torch.nn.ModuleList([torch.nn.Linear(64, 32)]), torch.randn(200, 64)
    x[:, 3] *= 100
    model[0].weight.data[:, 3] /= 100
    with torch.no_grad():
        exact = model[0](x)
        quantize(model)
        assert 0 < (model[0](x) - exact).square().mean() < 0.002 * exact.var()


def test_texts_with_the_words_of_the_labelled_examples_are_labelled_first():
    pool = [Example("", f"the {('river', 'tumour')[i % 10 == 0]} of case {i}", None, "") for i in range(500)]
    ordered = likest_first(pool, [Example("", ["the", "tumour", "of", "case"], None, "")] * 20)
    assert sorted(map(id, ordered)) == sorted(map(id, pool))
    assert sum("tumour" in each.text for each in ordered[:50]) > 35


def test_a_tagger_in_onnx_teaches_its_tags_without_hidden_states(models):
    hf_pcgmlm.export(models("tags"), "onnx", format="onnx")
    result = distill("onnx", unlabelled_dataset=texts(600, 1), num_layers=1, max_steps=40)
    assert result["agreement"]["entity_f1"] > 0.95


def test_an_onnx_folder_can_teach_and_the_student_can_be_exported_and_compared(models):
    hf_pcgmlm.export(models("classes"), "onnx", format="onnx")
    result = distill("onnx", unlabelled_dataset=texts(600, 1), student=models("student"), **LEARN)
    assert result["agreement"]["accuracy"] > 0.95 and result["teacher"]["parameters"] > 0
    hf_pcgmlm.export("distilled", "exported", format="onnx")
    assert predict("exported", ["w6 w10 w11 w12 w13 w14 w15"])[0]["label"] == "b"
    options = {"seeds": 1, "control": False, "max_steps": 1, "learning_rate": 1e-6}
    assert (
        hf_pcgmlm.compare("distilled", train_dataset=records("classes", 300, 0), **options)["models"][0]["mean"] > 0.9
    )


def test_labelled_examples_that_are_also_in_the_text_keep_their_labels(models, labelled):
    given, options = records("classes", 300, 1), {"student": models("student"), "max_steps": 2, "cache_dir": "cache"}
    result = distill(models("classes"), unlabelled_dataset=texts(600, 1), train_dataset=given, **options)
    assert result["train_examples"] == 300 and not {each["text"] for each in given} & set(labelled)


def test_checkpoints_that_distill_did_not_write_are_kept(models):
    Path("distilled/teacher/checkpoint-7").mkdir(parents=True)
    (mine := Path("distilled/teacher/checkpoint-7/trainer_state.json")).write_text("{}")
    options = {"unlabelled_dataset": texts(600, 1), "max_steps": 2, "budget": "20s"}
    for _ in range(2):  # the second call must not take the first for a run to continue
        with pytest.raises(UsageError, match="teacher exists and is not an empty folder"):
            distill(models("base"), train_dataset=records("classes", 30, 0), **options)
    distill(models("classes"), **options)
    assert mine.exists()


def test_a_labelled_example_that_is_scored_is_not_learnt_however_it_is_spaced(models):
    scored = records("classes", 20, 2)
    copies = [{**each, "text": each["text"].upper().replace(" ", "  ")} for each in scored]
    options = {"student": models("student"), "max_steps": 2, "test_dataset": scored}
    given = records("classes", 30, 3) + copies
    assert (
        distill(models("classes"), unlabelled_dataset=texts(600, 1), train_dataset=given, **options)["train_examples"]
        == 30
    )


def test_eight_words_in_a_row_are_recognized_inside_a_longer_sentence():
    eight = "one two three four five six seven eight"
    assert f"Count {eight} aloud." in HeldOut([Example("", eight, None, "")])
    assert eight in HeldOut([Example("", f"Count {eight} aloud.", None, "")])


def test_unlabelled_pairs_are_counted_where_a_text_is_missing_and_refused_where_damaged(models):
    pairs = [{"text": text, "text_pair": text[3:] * (i >= 7)} for i, text in enumerate(texts(600, 1))]
    options = {"student": models("student"), "max_steps": 2}
    assert distill(models("pairs"), unlabelled_dataset=pairs, **options)["skipped"] == {"pairs that lack a text": 7}
    pairs[500]["text_pair"] = {"not": "a text"}
    with pytest.raises(UsageError, match="item 500: expected text"):
        distill(
            models("pairs"), unlabelled_dataset=pairs, train_dataset=records("pairs", 300, 0), output_dir="b", **options
        )


def test_the_report_says_what_the_budget_left_out(cli, models, monkeypatch):
    monkeypatch.setattr(stages.Labeller, "prediction_speed", lambda self, examples: 1.0)
    Path("raw.txt").write_text("\n".join(texts(1500, 1)))
    Path("test.jsonl").write_text("\n".join(map(json.dumps, records("classes", 300, 2))))
    files, flags = ["--unlabelled_file", "raw.txt", "--test_file", "test.jsonl"], ["--budget", "0.5s", "--max_steps", 2]
    out = cli.text("distill", models("classes"), "--student", models("student"), *files, *flags)
    assert "on 150 of its 300 examples" in out and "A longer --budget would have the teacher label more" in out
    assert "| validation set | none |\n| test set | test.jsonl |" in Path("distilled/README.md").read_text()


def test_predict_answers_whole_files_with_their_names_and_offsets(models):
    contents = {"a": "w5 w12 w13\r\n\r\nw6 w12 w11 w13\r\n", "b": "w5 w12 w13\nw7 w14 w15\n"}
    Path("docs").mkdir()
    for name, text in contents.items():
        Path(f"docs/{name}.txt").write_bytes(text.encode())
    assert len(predict(models("tags"), "docs")) == 5
    answers = predict(models("tags"), "docs", file_format="document")
    assert [(each["file"], each["text"]) for each in answers] == [(f"docs/{k}.txt", v) for k, v in contents.items()]
    assert [[x["start"] for x in each["entities"]] for each in answers] == [[contents["a"].index("w11")], []]
    for name in contents:  # which makes it a brat folder
        Path(f"docs/{name}.ann").touch()
    assert predict(models("tags"), "docs") == answers
