"""From a configuration and its prepared text to a model and a trainer."""

import logging
from typing import NotRequired, TypedDict

from transformers import PreTrainedModel, set_seed

from pcgmlm_runtime.settings import max_positions

from ...config.options import Values
from ...config.presets import SEQUENCE_LENGTH
from ...config.resolve import PretrainConfig
from ...model.init.transfer import VECTOR_WIDTH, calibrate_output_bias, refine_embeddings
from ...model.init.vectors import init_from_vectors
from ...model.io.loading import check_size, check_tokenizer_fits, load_config
from ...objectives import objective_named
from ...training.callbacks.freeze import FreezeEncoder
from ...training.trainer import PCGMLMTrainer
from ..common.arguments import Schedule, training_arguments
from ..common.train import build_trainer
from ..finetune.data import forget_reading
from .dataset import PretrainingData, build_collator
from .model import build_model, model_config_for, on_fast_path
from .source_model import changes_vocabulary, load_source_model

logger = logging.getLogger(__name__)

_CALIBRATION_SEQUENCES = 48


def pretraining_schedule(config: PretrainConfig, data: PretrainingData, processes: int) -> Schedule:
    useful_steps = 0 if config.model.model_name_or_path else objective_named(config.model.objective).useful_steps
    return Schedule(config, processes, data.examples, useful_steps)


class PretrainingSetup:
    """Everything of a pretraining run but its weights, which a dry run does not need."""

    def __init__(self, config: PretrainConfig, data: PretrainingData, processes: int) -> None:
        self.data, self.objective = data, objective_named(config.model.objective)
        self.model_config = model_config_for(config, data.tokenizer)
        if config.trainer.do_train or config.model.num_layers:  # a classifier that is only trimmed stays one
            forget_reading(self.model_config)
        self.collator = build_collator(config, data.tokenizer)
        new_tokenizer, limit = not config.model.tokenizer_source, max_positions(self.model_config)
        if new_tokenizer or (limit and (config.model.config_overrides or config.model.context_length)):
            data.tokenizer.model_max_length = limit or max(512, config.max_seq_length)
        if new_tokenizer and not config.checkpoint:  # on a resume, the record names what has changed
            check_tokenizer_fits(data.tokenizer, self.model_config)
        self.parameters = check_size(self.model_config, self.objective.model_class, "the config")
        self.config, self._processes = config, processes
        self._head_fits: bool | None = None  # known once a pretrained model has been loaded
        self._has_new_tokens = bool(config.model.add_tokens)

    def schedule(self, config: PretrainConfig) -> Schedule:
        return pretraining_schedule(config, self.data, self._processes)

    def _new_model(self) -> PreTrainedModel:
        config, shape = self.config, self.model_config
        model = build_model(config, shape, self.data.corpus.token_counts)
        if config.model.init == "vectors" and not config.checkpoint:
            init_from_vectors(model, self.data.word_vectors(shape.vocab_size, shape.hidden_size))
        return model

    def _pretrained_model(self) -> PreTrainedModel:
        config, data = self.config, self.data
        source = load_source_model(config, self.model_config, data.tokenizer)
        model = source.model
        if model.fresh_tensors and self._head_fits is None:
            logger.warning(
                "%s has no head for this objective, so the head is newly initialized.", config.model.model_name_or_path
            )
        self._head_fits = source.head_fits
        self._has_new_tokens |= bool(source.new_ids)
        if source.new_ids:  # also on a resume, which scores this model as the one before training
            refine_embeddings(model, source.new_ids, data.word_vectors(model.config.vocab_size, VECTOR_WIDTH))
        if not source.head_fits and config.model.objective == "mlm":
            sequences = data.sample_sequences(_CALIBRATION_SEQUENCES, SEQUENCE_LENGTH)
            calibrate_output_bias(model, data.tokenizer, sequences, data.corpus.token_counts)
        return on_fast_path(model)

    @property
    def head_fits(self) -> bool:
        """Whether the pretrained model's head was trained for the vocabulary and the layers that this run has."""
        if self._head_fits is None:
            return load_source_model(self.config, self.model_config, self.data.tokenizer).head_fits
        return self._head_fits

    def trainer(self, values: Values, **keywords: object) -> PCGMLMTrainer:
        """Return a trainer with a newly built model. `values` come from a schedule."""
        config, data, args = self.config, self.data, training_arguments(values)
        set_seed(args.seed)
        model = self._pretrained_model() if config.model.model_name_or_path else self._new_model()
        trainer = build_trainer(
            PCGMLMTrainer,
            model,
            args,
            values,
            data_collator=self.collator,
            train_dataset=data.train,
            eval_dataset=data.split("validation", values.get("max_eval_samples")),
            processing_class=data.tokenizer,
            token_counts=data.corpus.token_counts,
            data_fingerprint=data.summary["fingerprint"],
            **keywords,
        )
        if steps := values.get("freeze_encoder_steps"):
            trainer.add_callback(FreezeEncoder(model, steps, self._has_new_tokens))
        return trainer


class Reshaping(TypedDict):
    """How a run changes a pretrained model. Each pair is the figure before, and the figure after."""

    parameters: list[int]
    layers: list[int]
    vocab_size: list[int]
    split_differently: NotRequired[float]  # after trimming: the share of the old tokens in a sample of the text


def reshaping_of(setup: PretrainingSetup) -> Reshaping | None:
    """Return how the run changes a pretrained model's vocabulary or depth, or None if it changes neither."""
    config, new = setup.config, setup.model_config
    source = config.model.model_name_or_path
    if not source or not (config.model.reshapes or changes_vocabulary(config.model, setup.data.tokenizer, config.hub)):
        return None
    old = load_config(source, config.hub)
    found = Reshaping(
        parameters=[check_size(old, setup.objective.model_class, source), setup.parameters],
        layers=[old.num_hidden_layers, new.num_hidden_layers],
        vocab_size=[old.vocab_size, new.vocab_size],
    )
    if "split_differently" in setup.data.summary:
        found["split_differently"] = setup.data.summary["split_differently"]
    return found
