import copy
import functools
import inspect
import pickle
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from helpers import MODERN, SMALL, VOCAB, assert_close, assert_same_gradients, make_batch, scramble, small_model
from runs import make_trainer, outcome

from hf_pcgmlm import UsageError, speed_up
from hf_pcgmlm.model.speed_up import FastForward
from hf_pcgmlm.training.fast_path import FastPath
from hf_pcgmlm.utils.process import replaced

FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert"]

LENGTHS = (40, 5, 33, 1, 17)


def upstream_model(kind, **more):
    distil = {"vocab_size": VOCAB, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}
    settings = {"distilbert": {**distil, "dropout": 0.0, "attention_dropout": 0.0}, "modernbert": MODERN}.get(
        kind, SMALL
    )
    config = transformers.AutoConfig.for_model(kind, **{"pad_token_id": 0, **settings, **more})
    return scramble(transformers.AutoModelForMaskedLM.from_config(config)).double()


def batch_for(kind, *arguments):
    return {k: v for k, v in make_batch(*arguments).items() if k != "token_type_ids" or kind in FAMILIES[:3]}


def shapes_in_the_feed_forward_layers(model):
    """The shapes that the layers which narrow 48 or 24 channels are given, as the model runs."""
    seen = []
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module.in_features in (24, 48):
            module.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[:-1]))
    return seen


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_whole_pass_is_packed_and_the_loss_and_gradients_are_transformers(upstream_in_float64, kind, padding, lora):
    fast, upstream, batch = speed_up(upstream_model(kind)), upstream_model(kind), batch_for(kind, LENGTHS, padding)
    if lora:
        config = {"target_modules": "all-linear", "init_lora_weights": False}
        fast, upstream = (peft.get_peft_model(model, peft.LoraConfig(**config)) for model in (fast, upstream))
        upstream.load_state_dict(fast.state_dict())
    seen, losses = shapes_in_the_feed_forward_layers(fast), []
    for model in (fast, upstream):
        losses.append(model(**batch).loss)
        losses[-1].backward()
    assert_close(*losses)
    assert_same_gradients(fast, upstream)
    assert seen[0] == (sum(LENGTHS),) and seen[-1] == ((batch["labels"] != -100).sum(),)


@pytest.mark.parametrize("change", ["hook", "relu", "states", "checkpointing", "square mask"])
def test_what_transformers_would_do_otherwise_still_happens(change):
    more = {"hidden_act": "relu"} if change == "relu" else {}
    fast, upstream, batch = speed_up(upstream_model("bert", **more)), upstream_model("bert", **more), make_batch()
    batch |= {"output_hidden_states": change == "states"}
    if change == "square mask":
        batch["attention_mask"] = torch.ones(4, 1, 14, 14).tril().bool()
    seen = shapes_in_the_feed_forward_layers(fast)
    for model in (fast, upstream):
        if change == "hook":
            model.bert.encoder.layer[0].intermediate.register_forward_hook(lambda _, __, output: 2 * output)
        if change == "checkpointing":
            model.gradient_checkpointing_enable()
        output = model(**batch)
        output.loss.backward()
        assert (output.hidden_states is not None) == (change == "states")
    assert_same_gradients(fast, upstream)
    assert len(seen) == (4 if change == "checkpointing" else 2)


@pytest.mark.slow
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("kind", ["roberta", "modernbert", "ours"])
def test_the_trainer_takes_the_fast_path_unasked_and_leaves_the_model_as_it_was(tmp_path, kind, smoothing):
    results, packed = {}, {}
    for fast in (True, False):
        model = upstream_model("bert" if kind == "ours" else kind).float()
        if fast and kind == "ours":
            (model, upstream) = small_model(), model
            model.load_state_dict(upstream.state_dict())
        seen, before = shapes_in_the_feed_forward_layers(model), set(vars(model))
        trainer = make_trainer(tmp_path, model, trainer={"speed_up": fast}, label_smoothing_factor=smoothing)
        results[fast], packed[fast] = outcome(trainer), len(seen[0]) == 1
        assert kind == "ours" or model.train()(**batch_for(kind)).logits is not None
        assert not {"forward", "_pcgmlm_fast", "accepts_loss_kwargs"} & (set(vars(model)) - before)
    assert packed == {True: True, False: False}
    assert results[True]["losses"] == pytest.approx(results[False]["losses"], abs=1e-4)
    assert_close(results[True]["weights"], results[False]["weights"], 1e-5)


def test_a_subclass_that_asks_for_the_outputs_gets_transformers_logits_under_mixed_precision_too(tmp_path):
    trainer, shapes = make_trainer(tmp_path, upstream_model("bert").float(), max_steps=1, bf16=True), []
    compute = trainer.compute_loss

    def with_outputs(model, batch, **more):
        loss, outputs = compute(model, batch, return_outputs=True, **more)
        return shapes.append(outputs.logits.shape[-1]) or loss

    trainer.compute_loss = with_outputs
    trainer.train()
    assert shapes == [VOCAB] and trainer.model.train()(**make_batch()).logits is not None


@pytest.mark.parametrize("kind", FAMILIES)
def test_speed_up_changes_one_instance_and_none_of_its_numbers(tmp_path, kind):
    upstream, batch = upstream_model(kind), make_batch()
    del batch["token_type_ids"]
    fast = pickle.loads(pickle.dumps(copy.deepcopy(speed_up(speed_up(upstream_model(kind))))))
    assert list(inspect.signature(fast.forward).parameters) == list(inspect.signature(upstream.forward).parameters)
    for half in (slice(0, 1), slice(1, 4)):
        output = fast(**{k: v[half] for k, v in batch.items()}, num_items_in_batch=(batch["labels"] != -100).sum())
        assert output.logits is None
        output.loss.backward()
    expected = upstream(**batch)
    expected.loss.backward()
    assert_same_gradients(fast, upstream, 1e-6 if kind == "modernbert" else 1e-9)  # its own loss is in float32
    assert_close(fast.eval()(**batch).logits, expected.logits)
    for training in (True, False):
        assert fast.train(training)(batch["input_ids"], labels=torch.full((4, 14), -100)).loss == 0
    for name, model in {"fast": fast, "upstream": upstream}.items():
        model.save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "fast" / file).read_bytes() == (tmp_path / "upstream" / file).read_bytes()


def test_speed_up_refuses_a_model_that_it_does_not_know():
    with pytest.raises(TypeError, match="ElectraForMaskedLM"):
        speed_up(upstream_model("electra"))


def test_the_trainer_takes_the_fast_path_after_accelerate_has_wrapped_the_model(tmp_path):
    model = upstream_model("bert").float()
    trainer = make_trainer(tmp_path, model, max_steps=1, bf16=True)
    trainer.evaluate()
    seen = []
    model.bert.encoder.layer[0].output.dense.register_forward_hook(lambda _, __, y: seen.append((y.ndim, y.dtype)))
    trainer.train()
    assert seen[0] == (2, torch.bfloat16)
    model(**make_batch())
    assert seen[-1] == (3, torch.bfloat16)  # accelerate's wrapper is back


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.register_forward_hook(print), "forward hook"),
        (lambda model: model.bert.encoder.layer[1].output.register_forward_hook(print), "layer.1.output has a hook"),
        (lambda model: setattr(model, "forward", functools.partial(model.forward)), "forward method"),
        (lambda model: model.bert.encoder.layer.append(torch.nn.Identity()), "layer.2 is wrapped or replaced"),
        (lambda model: model.config.update({"is_decoder": True}), "decoder"),
    ],
)
def test_a_model_that_cannot_take_the_fast_path_is_told_why(change, reason):
    model = upstream_model("bert")
    assert why_not_fast(model) is None and "ElectraForMaskedLM" in why_not_fast(upstream_model("electra"))
    change(model)
    assert reason in why_not_fast(model)


def test_concatenated_sequences_do_not_attend_to_each_other_in_transformers_modernbert(upstream_in_float64):
    model, sequences = upstream_model("modernbert"), [[5, 6, 7], [8, 9, 10, 11, 12]]
    expected = torch.cat([model(torch.tensor([ids])).logits for ids in sequences], 1)
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": ids} for ids in sequences])
    labels = batch.pop("labels")
    with replaced(model, forward=FastForward(model, padding_free=True)):
        assert_close(model(**batch, labels=labels).loss, torch.nn.functional.cross_entropy(expected[0], labels[0]))
        assert_close(model(**batch).logits, expected)
        model.model.layers[0].register_forward_hook(print)
        with pytest.raises(UsageError, match="layers.0 has a hook"):
            model(**batch)


@pytest.mark.slow
def test_a_compiled_model_follows_the_fast_path_in_and_out_without_compiling_again():
    model, batch, graphs = upstream_model("modernbert").float(), batch_for("modernbert"), []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    counts = []
    for _ in range(2):
        expected = compiled(**batch)
        with replaced(model, forward=FastForward(model)):
            found = compiled(**batch)
        assert found.logits is None and expected.logits is not None
        assert_close(found.loss, expected.loss, 1e-5)
        counts.append(len(graphs))
    assert counts[0] == counts[1]


def why_not_fast(model):
    return FastPath(SimpleNamespace(model=model, data_collator=None, compute_loss_func=None), True).why_off()
