"""A user's own `Trainer` code gives the same answer under `PCGMLMTrainer`. Only public names are used here."""

import inspect
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import optuna
import pytest
import torch
import transformers
from helpers import SMALL, VOCAB, assert_close, make_rows, make_tokenizer, small_model
from side_by_side import (
    ARGUMENTS,
    MASKED,
    accuracy_from_logits,
    assert_same_as_trainer,
    bert,
    build,
    modernbert,
    pad,
    smoothed_loss,
)
from transformers import Trainer, TrainingArguments

from hf_pcgmlm import PCGElectraForPreTraining, PCGMLMCollator, PCGMLMTrainer, speed_up

EXAMPLES = [{"input_ids": ids} for ids in make_rows(10)]
BEST = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
BEST |= {"load_best_model_at_end": True}


def masking_trainer(folder, model, kind=PCGMLMTrainer, masking=None, options=None, **arguments):
    collator = PCGMLMCollator(make_tokenizer(), mlm_probability=0.3, **masking or {})
    given = {"train_dataset": EXAMPLES, "eval_dataset": EXAMPLES, **(options or {})}
    return kind(model, TrainingArguments(folder, **{**ARGUMENTS, **arguments}), collator, **given)


def watch_for_packing(model):
    """Collects, for each training call of a linear layer, whether its input came without a batch dimension."""
    packed, layer = [], next(m for m in model.base_model.modules() if isinstance(m, torch.nn.Linear))
    layer.register_forward_hook(lambda module, x, _: packed.append(x[0].ndim == 2) if module.training else None)
    return packed


# The user's loss


def own_loss(base):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**{name: value.clone() for name, value in inputs.items()})
        loss = 20 - outputs.loss + outputs.logits[inputs["labels"] != -100].square().mean()
        return (loss, outputs) if return_outputs else loss

    return {"compute_loss": compute_loss}


def scaled_loss(base):
    def compute_loss(self, model, inputs, return_outputs=False, **more):
        found = base.compute_loss(self, model, inputs, return_outputs, **more)
        return (3 * found[0], found[1]) if return_outputs else 3 * found

    return {"compute_loss": compute_loss}


def own_training_step(base):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model.train()(**inputs).loss.sqrt()
        self.accelerator.backward(loss)
        return loss.detach()

    return {"training_step": training_step}


def own_prediction_step(base):
    def prediction_step(self, *args, **kwargs):
        loss, *rest = base.prediction_step(self, *args, **kwargs)
        return -loss, *rest

    return {"prediction_step": prediction_step}


def opting_out_of_the_label_count(base):
    def train(self):
        self.model_accepts_loss_kwargs = False
        return base.train(self)

    return {**scaled_loss(base), "train": train}


class WithPenalty(transformers.BertForMaskedLM):
    def forward(self, input_ids, attention_mask, labels):
        outputs = super().forward(input_ids, attention_mask, labels=labels)
        outputs.loss = outputs.loss + self.cls.predictions.bias.square().sum()
        return outputs


class Bigram(torch.nn.Module):
    """It has no config, and divides by the step's label count itself."""

    accepts_loss_kwargs = True

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.eye(VOCAB))

    def forward(self, input_ids, attention_mask, labels, num_items_in_batch):
        flat = self.table[input_ids.roll(1, 1)].flatten(0, 1), labels.flatten()
        return {"loss": torch.nn.functional.cross_entropy(*flat, reduction="sum") / num_items_in_batch}


def changed(make, change):
    def make_changed():
        change(model := make())
        return model

    return make_changed


def double_the_loss(module, inputs, outputs):
    outputs.loss = 2 * outputs.loss


def squared_logits(logits, labels, **_):
    return logits[labels != -100].square().mean()


ACCUMULATED = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
LOSSES = {
    "compute_loss": {"methods": own_loss, **BEST},
    "compute_loss around super": {"methods": scaled_loss, **ACCUMULATED},
    "compute_loss, a model without kwargs": {"methods": own_loss, "model": lambda: bert(WithPenalty), **ACCUMULATED},
    "model_accepts_loss_kwargs off": {"methods": opting_out_of_the_label_count, **ACCUMULATED},
    "loss_is_scaled_for_ga off": {
        "methods": lambda base: {**scaled_loss(base), "loss_is_scaled_for_ga": False},
        "model": bert,
        **ACCUMULATED,
    },
    "compute_loss_func": {"options": lambda _: {"compute_loss_func": smoothed_loss}, **ACCUMULATED},
    "training_step": {"methods": own_training_step},
    "prediction_step": {"methods": own_prediction_step, **BEST},
    "a model's forward": {"model": lambda: bert(WithPenalty)},
    "a plain module": {"model": Bigram, **ACCUMULATED},
    "a hook on the model": {"model": changed(bert, lambda model: model.register_forward_hook(double_the_loss))},
    "a hook on the head": {"model": changed(bert, lambda model: model.cls.register_forward_hook(lambda *x: x[2] / 2))},
    "loss_function": {"model": changed(modernbert, lambda model: setattr(model, "loss_function", squared_logits))},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_the_users_loss_is_trained_logged_and_evaluated(name):
    assert_same_as_trainer(**LOSSES[name])


def test_beside_the_users_loss_the_plain_metrics_are_still_reported(tmp_path):
    plain, custom = (build(PCGMLMTrainer, tmp_path, methods=methods).evaluate() for methods in (None, scaled_loss))
    assert custom["eval_loss"] == pytest.approx(3 * plain["eval_loss"])
    assert (custom["eval_mlm_loss"], custom["eval_perplexity"]) == (plain["eval_loss"], plain["eval_perplexity"])


def test_an_override_that_calls_super_evaluates_electra_without_the_last_steps_counts(tmp_path):
    kind = type("Subclass", (PCGMLMTrainer,), scaled_loss(PCGMLMTrainer))
    model = small_model(PCGElectraForPreTraining)
    trainer = masking_trainer(tmp_path, model, kind, per_device_eval_batch_size=10)
    trainer.train()
    expected = 3 * masking_trainer(tmp_path, model).evaluate()["eval_loss"]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected)


def test_a_batch_without_labels_does_not_stop_a_run_whose_own_loss_is_then_nan(tmp_path):
    def methods(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            return (outputs.loss, outputs) if return_outputs else outputs.loss

        return {"compute_loss": compute_loss}

    data = [{**each, "labels": [-100] * len(each["labels"])} for each in MASKED[:4]] + MASKED
    trainers = [
        build(kind, tmp_path, bert, methods, lambda _: {"train_dataset": data}) for kind in (PCGMLMTrainer, Trainer)
    ]
    assert [trainer.train().global_step for trainer in trainers] == [4, 4]
    assert_close(*(trainer.model.state_dict() for trainer in trainers), 1e-6)


def test_the_batches_that_fill_up_a_streams_last_step_have_no_weight_in_the_users_loss(tmp_path):
    stream, weights = datasets.Dataset.from_list(MASKED).to_iterable_dataset(), []
    for data in (MASKED, stream):  # three batches, so the second step of an epoch has one
        options = {"methods": own_loss, "options": lambda _, data=data: {"train_dataset": data}}
        (trainer := build(PCGMLMTrainer, tmp_path, gradient_accumulation_steps=2, **options)).train()
        weights.append(trainer.model.state_dict())
    assert_close(*weights, 0)


# The user's data loading and metrics


def reversed_loader(self, dataset=None):
    return torch.utils.data.DataLoader(MASKED[::-1], 3, collate_fn=pad)


def reversed_sampler(self, dataset=None):
    return range(7, -1, -1)


def with_another_eval_collator(base):
    def get_eval_dataloader(self, dataset=None):
        self.data_collator = lambda examples: pad([examples[0]] * len(examples))
        loader, self.data_collator = base.get_eval_dataloader(self, dataset), pad
        return loader

    return {"get_eval_dataloader": get_eval_dataloader}


def with_a_metric_added_later(base):
    def evaluate(self, *args, **kwargs):
        metrics = base.evaluate(self, *args, **kwargs)
        return {**metrics, "eval_gain": -metrics["eval_loss"]}

    return {"evaluate": evaluate}


def logging_by_itself(base):
    def training_step(self, *args):
        self.log({"loss": 7.0, "learning_rate": 1.0})
        return base.training_step(self, *args)

    return {"training_step": training_step}


def metrics(function):
    return lambda _: {"compute_metrics": function}


SCRIPTS = {
    "get_train_dataloader": {"methods": lambda _: {"get_train_dataloader": reversed_loader}},
    "_get_train_sampler": {"methods": lambda _: {"_get_train_sampler": reversed_sampler}},
    "_get_eval_sampler": {"methods": lambda _: {"_get_eval_sampler": reversed_sampler}},
    "get_eval_dataloader": {"methods": with_another_eval_collator, "options": metrics(accuracy_from_logits)},
    "evaluate": {"methods": with_a_metric_added_later, "metric_for_best_model": "gain", **BEST},
    "log": {"methods": logging_by_itself},
    "a metric called loss": {"options": metrics(lambda _: {"loss": 1.5})},
    "label_names": {
        "label_names": ["labels", "other_labels"],
        "options": lambda _: {
            "eval_dataset": [{**each, "other_labels": each["input_ids"]} for each in MASKED],
            "compute_metrics": lambda prediction: {"sum": prediction.label_ids[1].clip(0).sum()},
        },
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_users_loaders_and_metrics_are_used(name):
    assert_same_as_trainer(**SCRIPTS[name])


def test_with_the_users_sampler_the_masks_follow_the_epoch_and_the_schedule(tmp_path):
    batches = []

    class Sampled(PCGMLMTrainer):
        def _get_train_sampler(self, dataset=None):
            return range(4)

        def training_step(self, model, inputs, *more):
            batches.append(inputs["labels"] != -100)
            return super().training_step(model, inputs, *more)

    trainer = masking_trainer(tmp_path, small_model(), Sampled, {"final_mlm_probability": 1.0})
    trainer.train()
    assert batches[0].sum() < batches[-1].sum() == sum(len(each["input_ids"]) - 2 for each in EXAMPLES[:4])


def test_transformers_own_collator_gets_the_columns_that_trainer_would_give_it(tmp_path):
    data = [{**each, "word_ids": [None] * len(each["input_ids"]), "label": 1} for each in EXAMPLES]
    collator = transformers.DataCollatorForLanguageModeling(make_tokenizer(), mlm_probability=0.5)
    trainer = PCGMLMTrainer(bert(), TrainingArguments(tmp_path, **ARGUMENTS), collator, data)
    assert trainer.train().global_step == 4 and trainer.fast_path


# The best checkpoint and the best trial


@pytest.mark.parametrize("name", ["neg_perplexity", "inverse_mse"])
def test_a_stated_greater_is_better_stands(name):
    def compute_metrics(prediction):
        return {name: -np.square(prediction.predictions[:, 1, 5] - 9).mean()}

    options = {"compute_metrics": compute_metrics, "preprocess_logits_for_metrics": lambda logits, _: logits}
    assert_same_as_trainer(metric_for_best_model=name, greater_is_better=True, options=lambda _: options, **BEST)


@pytest.mark.parametrize("name", ["perplexity", "eval_wiki_perplexity"])
def test_for_the_trainers_own_perplexity_lower_is_better(tmp_path, name):
    options = {"eval_dataset": {"wiki": MASKED} if "wiki" in name else MASKED}
    trainer = build(PCGMLMTrainer, tmp_path, options=lambda _: options, metric_for_best_model=name, **BEST)
    trainer.train()
    key = f"eval_{name.removeprefix('eval_')}"
    assert trainer.state.best_metric == min(entry[key] for entry in trainer.state.log_history if key in entry)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compute_metrics", "direction", "arguments"),
    [(None, "minimize", {}), (None, "minimize", BEST), (accuracy_from_logits, "maximize", {})],
    ids=["loss", "with checkpoints", "the user's metric"],
)
def test_a_hyperparameter_search_finds_trainers_best_trial_on_the_fast_path(
    tmp_path, compute_metrics, direction, arguments
):
    best, packed = [], []

    def model_init():
        packed.append(watch_for_packing(model := modernbert()))
        return model

    for kind in (Trainer, PCGMLMTrainer):
        options = {"model": None, "model_init": model_init, "compute_metrics": compute_metrics}
        trainer = build(kind, tmp_path / kind.__name__, options=lambda _, o=options: o, max_steps=2, **arguments)
        key = "eval_score" if compute_metrics else "eval_loss"
        best += [
            trainer.hyperparameter_search(
                lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", [1e-4, 0.5])},
                (lambda found, key=key: found[key]) if kind is Trainer else None,
                n_trials=2,
                direction=direction,
                backend="optuna",
                sampler=optuna.samplers.BruteForceSampler(seed=0),
            )
        ]
    assert best[1].hyperparameters == best[0].hyperparameters == {"learning_rate": 0.5}
    assert best[1].objective == pytest.approx(best[0].objective, rel=1e-4)
    assert packed[-2:] == [[True, True]] * 2 and trainer.fast_path


@pytest.mark.slow
def test_a_trial_that_diverges_does_not_end_the_search(tmp_path):
    options = {"model": None, "model_init": lambda: modernbert()}
    trainer = build(PCGMLMTrainer, tmp_path, options=lambda _: options, max_steps=3)
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": [float("inf"), 0.05][trial.number]}, n_trials=2, backend="optuna"
    )
    assert best.run_id == "1"


# The fast path


def fast_path_lines(caplog):
    return [message for message in caplog.messages if "fast path" in message]


def test_evaluating_before_training_in_bfloat16_leaves_the_fast_path_on(tmp_path):
    packed = watch_for_packing(model := bert())
    trainer = masking_trainer(tmp_path, model, bf16=True, max_steps=1)
    trainer.evaluate()
    trainer.train()
    assert packed == [True] and trainer.fast_path


def test_a_call_that_asked_for_hidden_states_leaves_the_fast_path_on(tmp_path):
    model = bert()
    model(**pad(MASKED), output_hidden_states=True)  # transformers then leaves hooks on the layers
    packed = watch_for_packing(model)
    masking_trainer(tmp_path, model, max_steps=1).train()
    assert packed == [True]


def hooked_layer(model):
    model.bert.encoder.layer[0].register_forward_hook(lambda *_: None)


def albert():
    return transformers.AlbertForMaskedLM(transformers.AlbertConfig(**SMALL))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ({}, "is on."),
        ({"model": small_model}, "is on."),
        ({"model": lambda: speed_up(bert()), "methods": own_training_step}, "is on."),
        ({"methods": scaled_loss}, "is on."),
        ({"methods": own_loss}, "off: an overridden compute_loss"),
        ({"model": albert}, "off: the fast path does not support AlbertForMaskedLM"),
        ({"model": changed(bert, hooked_layer)}, "off: bert.encoder.layer.0 has a hook"),
        ({"options": lambda _: {"speed_up": False}}, "off: speed_up is False"),
        ({"options": lambda _: {"compute_loss_func": smoothed_loss}}, "off: compute_loss_func"),
    ],
)
def test_one_line_and_an_attribute_say_whether_steps_take_the_fast_path(tmp_path, caplog, settings, line):
    trainer = build(PCGMLMTrainer, tmp_path, max_steps=2, **settings)
    packed, forecast = watch_for_packing(trainer.model), trainer.fast_path
    trainer.train()
    (logged,) = fast_path_lines(caplog)
    assert line in logged and set(packed) == {trainer.fast_path} == {line == "is on."}
    assert forecast == trainer.fast_path or "methods" in settings


def test_a_batch_that_the_fast_path_cannot_take_is_reported(tmp_path, caplog):
    options = {"data_collator": lambda examples: {**pad(examples), "output_hidden_states": True}}
    trainer = build(PCGMLMTrainer, tmp_path, options=lambda _: options)
    trainer.train()
    assert "passes output_hidden_states" in fast_path_lines(caplog)[-1] and not trainer.fast_path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "methods"),
    [(modernbert, None), (modernbert, own_loss), (bert, None), (lambda: speed_up(modernbert()), None)],
    ids=["modernbert", "compute_loss", "bert", "speed_up"],
)
def test_padding_free_gives_the_padded_run_with_transformers_models(tmp_path, model, methods):
    kind, found = type("Subclass", (PCGMLMTrainer,), methods(PCGMLMTrainer) if methods else {}), []
    for padding_free in (True, False):
        options = {"compute_metrics": accuracy_from_logits}
        masking = {"padding_free": padding_free}
        trainer = masking_trainer(tmp_path, model(), kind, masking, options, per_device_eval_batch_size=10)
        before = trainer.evaluate()
        trainer.train()
        losses = [each[name] for each in (before, trainer.evaluate()) for name in ("eval_loss", "eval_perplexity")]
        found.append((trainer.model.state_dict(), [*losses, trainer.predict(EXAMPLES).metrics["test_loss"]]))
    assert_close(found[0][0], found[1][0], 1e-5)
    assert found[0][1] == pytest.approx(found[1][1], rel=1e-4)


def test_padding_free_is_refused_for_a_step_that_would_mix_the_sequences(tmp_path):
    kind = type("Subclass", (PCGMLMTrainer,), own_training_step(PCGMLMTrainer))
    trainer = masking_trainer(tmp_path, bert(), kind, {"padding_free": True})
    with pytest.raises(ValueError, match="compute_loss_context_manager"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_padding_free_is_refused_where_sequences_would_attend_to_each_other(tmp_path):
    roberta = transformers.RobertaForMaskedLM(transformers.RobertaConfig(**SMALL))
    for model, options, cause in [
        (roberta, {}, "RobertaForMaskedLM"),
        (changed(bert, hooked_layer)(), {}, "has a hook"),
        (modernbert(), {"speed_up": False}, "speed_up is False"),
    ]:
        with pytest.raises(ValueError, match=f"{cause}.*padding_free=False"):
            masking_trainer(tmp_path, model, masking={"padding_free": True}, options=options)


# In a notebook


def test_the_signature_shows_trainers_parameters_with_their_defaults():
    upstream, ours = (inspect.signature(kind).parameters for kind in (Trainer, PCGMLMTrainer))
    expected = [(each.name, each.kind, each.default) for each in upstream.values()]
    assert [(each.name, each.kind, each.default) for each in ours.values()][: len(expected)] == expected
    assert all(each.annotation is not each.empty for each in ours.values())


@pytest.mark.parametrize("threaded", [False, True])
def test_a_run_leaves_the_process_and_the_arguments_as_they_were(tmp_path, monkeypatch, threaded):
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        monkeypatch.delenv(name, raising=False)
    args = TrainingArguments(
        tmp_path, **{**ARGUMENTS, **BEST}, metric_for_best_model="loss", enable_jit_checkpoint=True
    )

    def state():
        loggers = [logging.getLogger(name) for name in ("", "transformers", "hf_pcgmlm")]
        logs = [(each.level, each.propagate, list(each.handlers)) for each in loggers]
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return dict(os.environ), logs, handlers, os.getcwd(), torch.get_num_threads(), args.to_dict()

    def run():
        trainer = PCGMLMTrainer(bert(), args, PCGMLMCollator(make_tokenizer()), EXAMPLES, EXAMPLES)
        trainer.evaluate()
        return trainer.train().global_step

    before = state()
    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(run).result() if threaded else run()) == 4
    assert state() == before
