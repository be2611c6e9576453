"""Every argument, method and callback event of `Trainer` is classed: the same, different on purpose, or refused.

A version of transformers that adds one fails here until it is classed. docs/trainer.md lists the last two classes.
"""

import dataclasses
import inspect
import re

import pytest
import torch
import transformers
from helpers import ROOT, assert_close, small_model
from side_by_side import (
    EVENTS,
    MASKED,
    Recorder,
    accuracy_from_logits,
    assert_same_as_trainer,
    bert,
    build,
    modernbert,
    smoothed_loss,
    with_tokenizer,
)
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments

from hf_pcgmlm import PCGElectraForPreTraining, PCGMLMTrainer

FIELDS = {field.name for field in dataclasses.fields(TrainingArguments)}
SAVING = {"save_strategy": "steps", "save_steps": 1}
RESUMED = {"unlike": ["train_loss"]}  # after a resume, Trainer's covers only the last steps
EVALUATING = {"eval_strategy": "steps", "eval_steps": 1}


def constructor(**given):
    return {"options": lambda _: given}


def batched_metric(prediction, compute_result):
    return {"last": float(prediction.predictions[prediction.label_ids != -100].sum()), "final": int(compute_result)}


def with_inputs_and_losses(prediction):
    return {"ids": prediction.inputs.clip(0).sum(), "losses": prediction.losses.sum()}


def of_each_batch(prediction):
    pairs = zip(prediction.predictions, prediction.label_ids, strict=True)
    return {"score": sum((logits.argmax(-1) == labels).sum() for logits, labels in pairs)}


def resume(trainer):
    trainer.train()
    trainer.args.max_steps = 6
    return trainer.train(f"{trainer.args.output_dir}/checkpoint-2").global_step


def with_equal_noise(trainer):
    """`Trainer`'s data loader draws from torch's generator too, so each step seeds that anew."""
    callback = transformers.TrainerCallback()
    callback.on_step_begin = lambda args, state, control, **_: torch.manual_seed(state.global_step) and None
    trainer.add_callback(callback)
    return trainer.train().training_loss


def run_out_of_memory_once(trainer):
    def fail(module, inputs):
        if trainer.state.global_step == 1 and len(inputs[0]) == 4:
            raise RuntimeError("CUDA out of memory.")

    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda m, x: fail(m, x) if m.training else None)
    return trainer.train().training_loss


# Each case runs under both trainers, which must give the same weights, logs, callback events and files.
SAME = {
    "epochs": {"max_steps": -1, "num_train_epochs": 1.5, "per_device_train_batch_size": 5, "logging_strategy": "epoch"}
    | {"eval_strategy": "epoch", "save_strategy": "epoch", "per_device_eval_batch_size": 5},
    "schedule": {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 0.01}, "warmup_steps": 2},
    "plateau": {"lr_scheduler_type": "reduce_lr_on_plateau", **EVALUATING}
    | {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9}},
    "adam": {"optim": "adamw_torch", "adam_beta1": 0.5, "adam_beta2": 0.8, "adam_epsilon": 0.1, "weight_decay": 0.5},
    "momentum": {"optim_args": "momentum=0.9", "max_grad_norm": 0.0, "learning_rate": 0.01},
    "accumulation": {"gradient_accumulation_steps": 2, "average_tokens_across_devices": False},
    "bf16": {"bf16": True, "tolerance": 1e-2},
    "activation_checkpointing": {"activation_checkpointing": True}
    | {"activation_checkpointing_kwargs": {"use_reentrant": False}},
    "gradient_checkpointing": {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": True},
    },
    "neftune": {
        "neftune_noise_alpha": 5.0,
        "use_cache": True,
        "torch_empty_cache_steps": 1,
        "script": with_equal_noise,
    },
    "auto_find_batch_size": {"auto_find_batch_size": True, "script": run_out_of_memory_once, "logging_steps": 2},
    "logging": {"logging_steps": 3, "logging_first_step": True, "include_num_input_tokens_seen": "non_padding"},
    "memory": {"skip_memory_metrics": False, "max_steps": 1},
    "debug": {"debug": "underflow_overflow", "max_steps": 2},
    "evaluation": {**EVALUATING, "eval_delay": 3, "eval_on_start": True, "eval_accumulation_steps": 1}
    | {"include_for_metrics": ["inputs", "loss"], **constructor(compute_metrics=with_inputs_and_losses)},
    "prediction_loss_only": {"prediction_loss_only": True, **constructor(compute_metrics=accuracy_from_logits)},
    "separate batches": {"eval_do_concat_batches": False, "eval_use_gather_object": True}
    | constructor(compute_metrics=of_each_batch),
    "batch_eval_metrics": {"batch_eval_metrics": True, **constructor(compute_metrics=batched_metric)},
    "checkpoints": {**SAVING, "save_total_limit": 2, "options": with_tokenizer},
    "best": {**EVALUATING, **SAVING, "load_best_model_at_end": True, "save_total_limit": 1}
    | {"metric_for_best_model": "loss", "greater_is_better": True},
    "saving the best": {
        **EVALUATING,
        "save_strategy": "best",
        "metric_for_best_model": "loss",
        "save_only_model": True,
    },
    "resume": {
        **SAVING,
        "script": resume,
        **RESUMED,
        "ignore_data_skip": True,
        "restore_callback_states_from_checkpoint": True,
    },
    "workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "dataloader_prefetch_factor": 3}
    | {"dataloader_pin_memory": False, "dataloader_multiprocessing_context": "fork"},
    "columns": {"remove_unused_columns": False, "label_names": ["labels"]},
    "dropping": {"dataloader_drop_last": True, "per_device_train_batch_size": 5},
    "unread by both": {"do_train": True, "do_eval": True, "do_predict": True, "resume_from_checkpoint": "nowhere"},
    "optimizers": {"options": lambda model: {"optimizers": (torch.optim.SGD(model.parameters(), 0.1, 0.5), None)}},
    "optimizer_cls_and_kwargs": constructor(optimizer_cls_and_kwargs=(torch.optim.Adagrad, {"lr": 0.01, "eps": 0.1})),
    "model_init": constructor(model=None, model_init=lambda: modernbert()),
    "callbacks": {**EVALUATING, **SAVING, "load_best_model_at_end": True}
    | {"options": lambda _: {"callbacks": [EarlyStoppingCallback(1, 9.0)]}},
    "several validation sets": constructor(eval_dataset={"a": MASKED[:4], "b": MASKED[4:]}),
    "preprocess_logits_for_metrics": constructor(
        preprocess_logits_for_metrics=lambda logits, labels: logits[..., 5], compute_metrics=lambda p: {"x": p[0].max()}
    ),
    "compute_loss_func": {"label_smoothing_factor": 0.1, **constructor(compute_loss_func=smoothed_loss)},
}
SLOW = ("memory", "auto_find_batch_size")  # they run the garbage collector
# Only `Trainer`'s own code reads these, and most take a GPU, a cluster, a service or a compiler to try.
PASSED_ON = """
    output_dir use_cpu tf32 optim_target_modules torch_compile torch_compile_backend torch_compile_mode use_liger_kernel
    liger_kernel_config log_on_each_node log_level log_level_replica disable_tqdm report_to run_name project
    trackio_space_id trackio_bucket_id trackio_static_space_id hub_private_repo hub_model_id
    full_determinism ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend
    ddp_timeout fsdp fsdp_config deepspeed local_rank warmup_ratio logging_dir
""".split()  # noqa: SIM905
DIFFERENT = """
    seed data_seed train_sampling_strategy length_column_name dataloader_drop_last gradient_accumulation_steps
    label_smoothing_factor logging_nan_inf_filter greater_is_better enable_jit_checkpoint fp16 fp16_full_eval
    bf16_full_eval hub_token push_to_hub save_on_each_node save_only_model ddp_find_unused_parameters
    hub_strategy hub_always_push hub_revision
    data_collator compute_metrics predict evaluate train get_train_dataloader get_eval_dataloader group_by_length
""".split()  # noqa: SIM905
REFUSED = {
    "split_batches": {"accelerator_config": {"split_batches": True}},
    "dispatch_batches": {"accelerator_config": {"dispatch_batches": True}},
    "dataloader_in_order": {"dataloader_in_order": False},
    "batch_rebalance": {"train_sampling_strategy": "batch_rebalance"},
    "label smoothing": {"label_smoothing_factor": 0.1, "model": lambda: small_model(PCGElectraForPreTraining)},
}
REFUSED_FIELDS = {"accelerator_config", "dataloader_in_order", "parallelism_config"}

CONSTRUCTOR = """
    model args data_collator train_dataset eval_dataset processing_class model_init compute_loss_func compute_metrics
    callbacks optimizers optimizer_cls_and_kwargs preprocess_logits_for_metrics
""".split()  # noqa: SIM905
OVERRIDDEN = """
    call_model_init compute_loss evaluation_loop get_batch_samples get_eval_dataloader get_test_dataloader
    get_train_dataloader hyperparameter_search log prediction_step train training_step compute_loss_context_manager
    push_to_hub save_model
""".split()  # noqa: SIM905
INHERITED = """
    add_callback autocast_smart_context_manager create_accelerator_and_postprocess
    create_model_card create_optimizer create_optimizer_and_scheduler create_scheduler end evaluate floating_point_ops
    get_cp_size get_decay_parameter_names get_learning_rates get_num_trainable_parameters get_optimizer_cls_and_kwargs
    get_optimizer_group get_resumed_dataloader get_sp_size get_total_train_batch_size get_tp_size init_hf_repo
    is_local_process_zero is_world_process_zero log_metrics metrics_format num_examples pop_callback predict
    remove_callback save_metrics save_state set_initial_training_values
    store_flos num_tokens compare_trainer_and_checkpoint_args propagate_args_to_deepspeed
""".split()  # noqa: SIM905
KNOWN_EVENTS = """
    on_init_end on_train_begin on_epoch_begin on_step_begin on_substep_end on_pre_optimizer_step on_optimizer_step
    on_step_end on_log on_evaluate on_prediction_step on_save on_epoch_end on_train_end on_predict on_push_begin
""".split()  # noqa: SIM905
METHODS = [name for name in dir(Trainer) if not name.startswith("_") and callable(getattr(Trainer, name))]


def skip_unless_known(settings):
    if unknown := settings.keys() - FIELDS - {"options", "script", "tolerance", "unlike", "model"}:
        pytest.skip(f"transformers {transformers.__version__} has no {min(unknown)}")


def test_everything_that_trainer_takes_is_classed():
    compared = {name for case in SAME.values() for name in case}
    assert FIELDS - compared - {*PASSED_ON, *DIFFERENT, *REFUSED_FIELDS} == set()
    assert set(inspect.signature(Trainer).parameters) - set(CONSTRUCTOR) == set()
    assert set(METHODS) - {*OVERRIDDEN, *INHERITED} == set()
    assert {name for name in METHODS if getattr(PCGMLMTrainer, name) != getattr(Trainer, name)} == set(OVERRIDDEN)
    assert set(EVENTS) - set(KNOWN_EVENTS) == set()


def test_the_trainer_reads_no_field_that_is_classed_as_passed_on():
    paths = (ROOT / "hf_pcgmlm" / "training").glob("*.py")
    source = "".join(path.read_text() for path in paths if path.name != "run.py")  # only a command has a Run
    assert set(re.findall(r"""args(?:\.|, ")(\w+)""", source)) & set(PASSED_ON) <= {"output_dir"}


def test_the_manual_names_all_that_differs_or_is_refused():
    named = set(re.findall(r"\w+", " ".join(re.findall("`[^`\n]+`", (ROOT / "docs" / "trainer.md").read_text()))))
    assert {*DIFFERENT, *REFUSED_FIELDS} - named == set()


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in SAME])
def test_the_setting_has_the_same_effect_as_under_trainer(name):
    skip_unless_known(SAME[name])
    trainer = assert_same_as_trainer(**SAME[name])
    assert trainer.fast_path == (name not in ("debug", "compute_loss_func"))


@pytest.mark.parametrize("cause", REFUSED)
def test_the_setting_is_refused_by_name(tmp_path, cause):
    skip_unless_known(REFUSED[cause])
    with pytest.raises(ValueError, match=f"does not support.*{cause}"):
        build(PCGMLMTrainer, tmp_path, **REFUSED[cause])


def test_every_override_and_callback_event_that_trainer_reaches_is_reached():
    called, recorders = {}, []

    def methods(base):
        def spy(name):
            def method(self, *args, **kwargs):
                called.setdefault(base, set()).add(name)
                return getattr(base, name)(self, *args, **kwargs)

            return method

        return {name: spy(name) for name in METHODS if inspect.isfunction(inspect.getattr_static(base, name))}

    def script(trainer):
        trainer.train()
        trainer.train(f"{trainer.args.output_dir}/checkpoint-1")
        return trainer.predict(MASKED).metrics["test_loss"]

    def options(_):
        recorders.append(Recorder())
        return {"callbacks": recorders[-1:]}

    settings = {**SAVING, **EVALUATING, "gradient_accumulation_steps": 2, "max_steps": 2, "logging_strategy": "no"}
    assert_same_as_trainer(methods=methods, script=script, options=options, **settings, **RESUMED)
    assert called[PCGMLMTrainer] >= called[Trainer] and len(called[Trainer]) > 25
    assert recorders[0].events == recorders[1].events
    assert {event for event, *_ in recorders[1].events} == set(EVENTS) - {"on_push_begin"}


def test_label_smoothing_trains_as_under_trainer_and_is_left_out_of_eval_loss(tmp_path):
    upstream, trainer = (build(kind, tmp_path, bert, label_smoothing_factor=0.2) for kind in (Trainer, PCGMLMTrainer))
    assert trainer.train().training_loss == pytest.approx(upstream.train().training_loss, rel=1e-5)
    unsmoothed = build(Trainer, tmp_path, lambda: upstream.model).evaluate()["eval_loss"]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(unsmoothed, rel=1e-5)


def test_a_full_evaluation_in_bfloat16_gives_trainers_loss_and_keeps_the_weights_precise(tmp_path):
    upstream, trainer = (build(kind, tmp_path, bf16_full_eval=True) for kind in (Trainer, PCGMLMTrainer))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(upstream.evaluate()["eval_loss"], rel=1e-3)
    assert_close(trainer.model.state_dict(), modernbert().state_dict(), 0)


def test_evaluation_drops_no_example(tmp_path):
    trainer = build(PCGMLMTrainer, tmp_path, dataloader_drop_last=True, per_device_eval_batch_size=5)
    assert trainer.evaluate()["eval_tokens"] == 2 * len(MASKED)
