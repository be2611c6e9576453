"""`compute_metrics` and `predict` get what `Trainer` gives them. The oracle is `Trainer` itself."""

import functools
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import scipy.special
import torch
from helpers import VOCAB, assert_close, small_model
from side_by_side import MASKED, accuracy_from_logits, assert_same_as_trainer, bert, build, modernbert, smoothed_loss
from transformers import Trainer

from hf_pcgmlm import PCGMLMTrainer


def with_metric(function, **more):
    return lambda _: {"compute_metrics": function, **more}


def of_labelled(function):
    return lambda p: {"score": float(function(p.predictions[p.label_ids != -100], p.label_ids[p.label_ids != -100]))}


def per_token(prediction):
    pairs = [pair for sequence in zip(*prediction, strict=True) for pair in zip(*sequence, strict=True)]
    return {"score": np.mean([np.argmax(logits) == label for logits, label in pairs if label != -100])}


def top_k(prediction, k):
    logits, labels = prediction
    return {"score": (np.argsort(logits)[..., -k:] == labels[..., None]).any(-1)[labels != -100].mean()}


class Accuracy:
    def __call__(self, prediction):
        return self.compute(prediction)

    def compute(self, prediction):
        return accuracy_from_logits(prediction, lambda logits: np.array(logits).argmax(2))


STYLES = {
    "argmax": accuracy_from_logits,
    "np.argmax": lambda p: accuracy_from_logits(p, lambda logits: np.argmax(logits, axis=2)),
    "np.asarray": lambda p: accuracy_from_logits(p, lambda logits: np.asarray(logits).argmax(-1)),
    "torch.argmax": lambda p: accuracy_from_logits(p, lambda logits: torch.tensor(logits).argmax(-1).numpy()),
    "torch.max": lambda p: accuracy_from_logits(p, lambda x: torch.max(torch.tensor(x), dim=-1).indices.numpy()),
    "softmax": lambda p: accuracy_from_logits(p, lambda logits: scipy.special.softmax(logits, -1).argmax(-1)),
    "per token": per_token,
    "top 5 through a helper": lambda p: top_k(p, 5),
    "a partial": functools.partial(top_k, k=3),
    "a callable object": Accuracy(),
    "a method": Accuracy().compute,
    "either kind": lambda p: {"score": p[0].ndim + ((p[0].argmax(-1) if p[0].ndim == 3 else p[0]) == p[1]).sum()},
    "a tuple check": lambda p: {"score": (p[0][0] if isinstance(p[0], tuple) else p[0]).shape[-1]},
    "labelled first": of_labelled(lambda logits, labels: (logits.argmax(1) == labels).mean()),
    "torch.topk": of_labelled(lambda x, y: (torch.tensor(x).topk(2).indices.numpy() == y[:, None]).any(1).mean()),
    "cross-entropy": of_labelled(lambda x, y: torch.nn.functional.cross_entropy(torch.tensor(x), torch.tensor(y))),
    "reciprocal rank": of_labelled(lambda x, y: (1 / (x >= np.take_along_axis(x, y[:, None], 1)).sum(1)).mean()),
    "confidence": of_labelled(lambda x, _: (np.exp(x).max(-1) / np.exp(x).sum(-1)).mean()),
    "margin": of_labelled(lambda x, _: np.diff(np.sort(x)[..., -2:]).mean()),
    "mean logit": of_labelled(lambda x, _: x.std()),
    "reshaped": lambda p: {"score": (p[0].reshape(p[1].size, -1).argmax(1) == p[1].ravel()).sum()},
    "as lists": lambda p: {"score": sum(map(max, p.predictions[0].tolist()[:3]))},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    trainer = build(Trainer, tmp_path_factory.mktemp("trained"), learning_rate=0.5, max_steps=9)
    trainer.train()
    return trainer.model


@pytest.mark.parametrize("name", STYLES)
def test_a_metric_of_any_style_gives_trainers_number(tmp_path, trained, name):
    assert max(len(each["input_ids"]) for each in MASKED) == len(MASKED)  # so a wrong axis broadcasts without an error
    upstream, ours = (
        build(kind, tmp_path, lambda: trained, options=with_metric(STYLES[name])) for kind in (Trainer, PCGMLMTrainer)
    )
    expected = upstream.evaluate()["eval_score"]
    assert expected > 0.1
    assert [ours.evaluate()["eval_score"], ours.predict(MASKED).metrics["test_score"]] == [expected] * 2


@pytest.mark.parametrize("make", [bert, modernbert, small_model])
@pytest.mark.parametrize("hidden_states", [False, True])
def test_predict_gives_trainers_arrays(tmp_path, make, hidden_states):
    model = make()
    model.config.output_hidden_states = hidden_states
    expected, found = (build(kind, tmp_path, lambda: model).predict(MASKED) for kind in (Trainer, PCGMLMTrainer))
    assert type(found.predictions) is (tuple if hidden_states else np.ndarray)
    assert_close(found[:2], expected[:2], 0)


def test_the_best_checkpoint_by_the_users_metric_is_trainers():
    best = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    options = with_metric(lambda prediction: STYLES["reciprocal rank"](prediction))
    ours = assert_same_as_trainer(options=options, load_best_model_at_end=True, metric_for_best_model="score", **best)
    assert ours.state.best_global_step > 1


@pytest.mark.parametrize("more", [{}, {"compute_loss_func": smoothed_loss}], ids=["a metric", "and a loss"])
def test_the_users_functions_and_the_token_weighted_metrics_share_one_pass(tmp_path, trained, more):
    plain, calls = build(PCGMLMTrainer, tmp_path, lambda: trained).evaluate(), []
    with trained.model.final_norm.register_forward_hook(lambda *_: calls.append(1)):
        found = build(
            PCGMLMTrainer, tmp_path, lambda: trained, options=with_metric(accuracy_from_logits, **more)
        ).evaluate()
    assert len(calls) == len(MASKED) // 4
    assert found["eval_mlm_loss" if more else "eval_loss"] == pytest.approx(plain["eval_loss"])
    assert found["eval_accuracy"] == found["eval_score"] == plain["eval_accuracy"]


def test_logits_that_cannot_fit_in_memory_are_refused_before_the_first_step(tmp_path, monkeypatch):
    validation = MASKED * 20_000
    size = len(validation) * 12 * VOCAB * 4
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=size))
    trainer = build(PCGMLMTrainer, tmp_path, options=with_metric(accuracy_from_logits, eval_dataset=validation))
    advice = rf"{size / 1e9:.1f} GB.*preprocess_logits_for_metrics=lambda logits, labels: logits.argmax\(-1\)"
    for call in (trainer.train, trainer.evaluate, lambda: trainer.predict(validation)):
        with pytest.raises(ValueError, match=advice):
            call()
    assert trainer.state.global_step == 0
    trainer.preprocess_logits_for_metrics = lambda logits, labels: logits.argmax(-1)
    assert trainer.train().global_step == 4


def test_an_error_in_compute_metrics_is_raised(tmp_path):
    with pytest.raises(IndexError, match="tuple index"):
        build(PCGMLMTrainer, tmp_path, options=with_metric(lambda prediction: prediction[5])).evaluate()
