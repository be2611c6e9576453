"""The classifier of a fine-tuning run, and its training."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments

from ...config.options import FinetuneOptions, Values, build
from ...model.classifier_steps import training_without_padding
from ...model.io.loading import ModelSource, load_model
from ...model.output_scale import output_layer, standardized_head
from ...training.classifier import ClassifierTrainer, StopEarly
from ..budget.deadline import Deadline, KeepToBudget
from ..common.arguments import Schedule
from ..common.pretrained import dropout_values
from ..common.train import build_trainer, run_training
from .data import ClassifierData

_MAX_OFFSET = 2.0  # nats. Beyond it, the false alarms of a very rare label would outnumber its finds


def build_classifier(
    source: ModelSource, config: PreTrainedConfig, data: ClassifierData, dropout: float | None
) -> PreTrainedModel:
    """Load the model. A head that the checkpoint has is kept if the task can use it, and replaced if not."""
    config.update(dropout_values(config, dropout))
    model = load_model(source, data.task.model_class, config, new_head=True)
    if not data.keeps_head and not any(name.startswith("classifier.") for name in model.fresh_tensors):
        for name, parameter in model.named_parameters():
            if name.startswith("classifier."):
                parameter.data.normal_(0, 0.02 if parameter.ndim > 1 else 0)
    return model


def _logit_offset(model: PreTrainedModel, data: ClassifierData, balance: float | None) -> torch.Tensor | None:
    """Return the logit adjustment of Menon et al. (2021). A new head starts at the label frequencies that it leaves."""
    if not balance or (priors := data.task.log_priors(data.train, len(data.names))) is None:
        return None
    offset = (balance * priors).clamp(-_MAX_OFFSET, _MAX_OFFSET)
    if not data.keeps_head or model.fresh_tensors:
        output_layer(model).bias.data.copy_(priors - offset)
    return offset


def train_classifier(
    model: PreTrainedModel,
    schedule: Schedule,
    args: TrainingArguments,
    data: ClassifierData,
    source: ModelSource,
    hooks: Values,
    deadline: Deadline | None = None,
    write_model: Callable[[Path], None] | None = None,
) -> tuple[ClassifierTrainer, dict[str, float]]:
    """Build the trainer, and train unless the run only evaluates. Also returns the metrics of training.

    `write_model` writes the model for a push during training, if it does not open from a checkpoint.
    """
    config, options, scale = schedule.config, build(schedule.config.values, FinetuneOptions), None
    trains = config.trainer.do_train
    with ExitStack() as while_training:
        if trains and options.standardize_labels:
            labels = np.array([each["labels"] for each in data.train])
            scale = 2.0 ** round(math.log2(labels.std() or 1.0))
            while_training.enter_context(standardized_head(model, float(labels.mean()), scale))
        trainer = build_trainer(
            ClassifierTrainer,
            model,
            args,
            config.values,
            task=data.task,
            names=data.scored_names,
            fingerprint=data.summary["fingerprint"],
            logit_offset=_logit_offset(model, data, options.class_balance) if trains else None,
            label_scale=scale,
            token_dropout=options.token_dropout or 0.0,
            processing_class=data.tokenizer,
            train_dataset=data.train,
            eval_dataset=data.validation or None,
            **hooks,
        )
        trainer.write_model = write_model
        if deadline:
            KeepToBudget(deadline, schedule, trainer).attach()
        flags = config.sources.flags.keys()
        if options.early_stopping_patience and (
            "early_stopping_patience" in flags or not flags & {"max_steps", "num_train_epochs"}
        ):
            trainer.add_callback(StopEarly(options.early_stopping_patience))
        # On a GPU, finding the padding would make each step wait for the device; and a compiler wants few shapes.
        if args.device.type == "cpu" and not args.torch_compile:
            while_training.enter_context(training_without_padding(model))
        return trainer, run_training(schedule, trainer, source) if trains else {}
