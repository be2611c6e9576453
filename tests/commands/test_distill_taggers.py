"""What a tagger teaches beside its tags, and on which texts."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
import transformers
from helpers import make_tokenizer
from safetensors.torch import save_file
from sklearn.decomposition import PCA
from transformers.modeling_outputs import TokenClassifierOutput

from hf_pcgmlm.commands.distill.choosing import new_rare_tags_first
from hf_pcgmlm.commands.distill.labeller import Labeller, TeacherLabels
from hf_pcgmlm.commands.distill.states import Outputs, principal_axes
from hf_pcgmlm.readers.labelled.examples import Example
from hf_pcgmlm.tasks import task_named
from hf_pcgmlm.tasks.losses import CrossEntropy
from hf_pcgmlm.tasks.token_classification import TokenClassification

NAMES = ["B-X", "O"]
SHAPE = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
SHAPES = {
    "bert": SHAPE,
    "albert": SHAPE | {"embedding_size": 8},
    "big_bird": SHAPE | {"block_size": 2, "num_random_blocks": 1},  # it pads 21 tokens to 22
    "funnel": {"d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 16, "block_sizes": [1, 2, 2]},  # it pools
}


def tagger(kind="bert"):
    torch.manual_seed(0)
    tok = make_tokenizer()
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tok), id2label=dict(enumerate(NAMES)), **SHAPES[kind]
    )
    model = transformers.AutoModelForTokenClassification.from_config(config).eval()
    return Labeller(model, tok, TokenClassification(NAMES), False)


def sentences(count, seed):
    rng = random.Random(seed)
    return [Example("", [f"w{rng.randrange(5, 40)}" for _ in range(19)], None, "") for _ in range(count)]


def test_the_axes_are_the_principal_components_half_whitened():
    states = torch.randn(2000, 80, generator=torch.Generator().manual_seed(0)) * 1.1 ** torch.arange(80) + 5
    axes, pca = principal_axes(states), PCA(64, svd_solver="full").fit(states.double())
    expected = pca.transform(states.double()) / pca.explained_variance_**0.25
    found = ((states - axes[0]) @ axes[1:].T).numpy()
    np.testing.assert_allclose(abs(found), abs(expected / expected.std()), atol=0.02)


@pytest.mark.parametrize("kind", SHAPES)
def test_each_word_gets_its_logits_and_the_hidden_states_of_a_middle_layer(kind, tmp_path):
    labels, examples = TeacherLabels(teacher := tagger(kind), tmp_path), sentences(4, 0)
    labels.include_states(examples)
    inputs = teacher.tokenizer([each.text for each in examples], is_split_into_words=True, return_tensors="pt")
    with torch.no_grad():
        plain = teacher.model(**inputs, output_hidden_states=True)
    states = plain.hidden_states[-2 if kind == "funnel" else 2][:, 1:20]
    expected = torch.cat([plain.logits[:, 1:20], (states - teacher.axes[0]) @ teacher.axes[1:].T], -1)
    torch.testing.assert_close(
        torch.stack([torch.cat(each, -1) for each in labels(examples)]), expected, atol=5e-3, rtol=5e-3
    )


def test_a_cache_keeps_its_axes_and_never_serves_states_along_others(tmp_path):
    def opened(seed):
        (labels := TeacherLabels(tagger(), tmp_path)).include_states(sentences(4, seed))
        return labels

    opened(0)(examples := sentences(3, 9))
    assert opened(1).has(examples)
    (tmp_path / "axes.safetensors").unlink()
    assert not opened(1).has(examples)


def test_the_states_count_only_for_words_that_the_teacher_saw():
    outputs = TokenClassifierOutput(logits=torch.zeros(1, 3, 2), hidden_states=(torch.tensor([[1.0, 3.0]] * 2),))
    targets = {  # of a token that the teacher saw, of a labelled one, and of padding
        "soft_targets": torch.tensor([[[0.5, 0.5], [1.0, 0.0], [0.0, 0.0]]]).half(),
        "teacher_states": torch.tensor([[[0.0, 1.0], [0.0, 0.0], [0.0, 0.0]]]).half(),
    }
    loss = CrossEntropy()(outputs, targets, torch.tensor([[1, 1, 0]])) / CrossEntropy().count(targets)
    assert float(loss) == pytest.approx(np.log(2) + 2.0 * (1 + 4) / 2)


def test_texts_with_new_entities_are_labelled_first_and_each_text_once(tmp_path):
    """Every capitalized word is an entity. A tenth of the texts have a new one, and a tenth the same one."""
    names = [f"Name{chr(97 + i // 260)}{chr(97 + i // 10 % 26)}" if i % 10 == 0 else "Paris" for i in range(1000)]
    pool = [Example("", f"we saw {x if i % 5 == 0 else x.lower()} in {i}", None, "") for i, x in enumerate(names)]
    teacher = tagger()
    teacher.outputs = lambda some: [Outputs(torch.tensor([[w.istitle(), 0.5] for w in each.text])) for each in some]
    order = new_rare_tags_first(pool, TeacherLabels(teacher, tmp_path), 20)
    first = [each.text for each in islice(order, 120)]
    assert sum(words[2].startswith("Name") for words in first) > 75
    assert 20 < sum(words[2] == "paris" for words in first) < 40
    assert sorted(map(" ".join, first + [each.text for each in order])) == sorted(each.text for each in pool)


def test_a_classifier_gives_each_tokens_states_unless_it_reads_a_text_in_chunks(tmp_path):
    tok = make_tokenizer()
    config = transformers.BertConfig(vocab_size=len(tok), max_position_embeddings=32, **SHAPE)
    model = transformers.BertForSequenceClassification(config).eval()
    labels = TeacherLabels(teacher := Labeller(model, tok, task_named("single_label_classification"), False), tmp_path)
    examples = [Example("", " ".join(["w7", "w9"] * count), None, "") for count in (3, 40, 1, 9)]
    labels.include_states(examples)
    for example, (_, states) in zip(examples, labels(examples), strict=True):
        if len(example.text) > 100:
            assert states is None
            continue
        with torch.no_grad():
            plain = model(**tok(example.text, return_tensors="pt"), output_hidden_states=True).hidden_states[2][0]
        torch.testing.assert_close(states.float(), (plain - teacher.axes[0]) @ teacher.axes[1:].T, atol=0.02, rtol=0.02)


def test_a_cache_with_the_states_behind_the_logits_still_opens(tmp_path):
    (labels := TeacherLabels(tagger(), tmp_path / "new")).include_states(examples := sentences(3, 0))
    expected = labels(examples)
    joined = {labels._key(x): torch.cat(each, -1).half() for x, each in zip(examples, expected, strict=True)}
    save_file(joined | {"axes": labels.teacher.axes}, tmp_path / "old.safetensors")
    (old := TeacherLabels(tagger(), tmp_path)).include_states([])
    assert old.has(examples)
    torch.testing.assert_close(old(examples), expected, atol=1e-3, rtol=1e-3)
