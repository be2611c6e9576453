"""The plan of `pcgmlm train`, and all of its defaults."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from transformers import TrainingArguments

from ...config.options import (
    PRETRAIN_OPTIONS,
    DataOptions,
    MaskingOptions,
    ModelOptions,
    SequenceOptions,
    build,
    check_known,
)
from ...config.reading import ReadOptions
from ...config.resume import ResumeState, recall
from ...data.corpus.prepare import CorpusSpec
from ...data.tokenizing.wordpiece import train_wordpiece
from ...errors import UsageError
from ...model.architectures import architecture_named
from ...model.io.loading import check_size, load_config, load_tokenizer, max_positions
from ...objectives import objective_named
from ...objectives.base import Objective
from ...training.arguments import refuse_unsupported, sampling_strategy
from ...training.base import HALF_WEIGHTS
from ...utils.paths import as_list
from .model import make_config, tokenizer_spec
from .plan import Plan, checked_arguments, resolve
from .pretrained import check_packing

ROW_LENGTH = 128
_ALWAYS = {"warmup_steps": 0.1, "logging_steps": 0.025}
_FROM_SCRATCH = {
    "adam_beta2": 0.98,
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 32,
    "decay_share": 0.3,
}
# The run without arguments, tuned to learn from context in about two minutes on two cores.
_DEMO = {"mlm_probability": 0.3, "vocab_size": 1500, "max_steps": 2000, "per_device_train_batch_size": 8}
_FORMAT_1_DEMO = {
    "per_device_train_batch_size": 32,
    "mlm_probability": 0.3,
    "vocab_size": 1500,
    "max_steps": 2800,
    "max_seq_length": 32,
}


@dataclass(frozen=True)
class PretrainPlan(Plan):
    objective: Objective
    data: DataOptions
    rows: SequenceOptions
    read: ReadOptions
    model: ModelOptions
    masking: MaskingOptions

    @property
    def length(self) -> int:
        return self.options["max_seq_length"]

    @property
    def hub(self) -> dict[str, Any]:
        return _hub(self.model, self.data)

    @property
    def preparation(self) -> CorpusSpec:
        spec = replace(
            tokenizer_spec(self.model, 0), sentinels=self.objective.sentinels, word_rule=self.options.get("word_rule")
        )
        return CorpusSpec(
            self.read,
            self.length,
            self.rows.line_by_line,
            self.run.validation_split_percentage / 100,
            self.data.streaming,
            None if self.model.tokenizer_source else spec,
            self.rows.fit_documents,
        )

    def named_tokenizer(self) -> Any:
        """None where one is to be trained."""
        source = self.model.tokenizer_source
        return load_tokenizer(source, {**self.hub, "use_fast": self.model.use_fast_tokenizer}) if source else None

    def tokenizer_or_stand_in(self) -> Any:
        return self.named_tokenizer() or _stand_in(self.objective)

    def collator(self, tokenizer: Any) -> Any:
        multiple = self.length if self.data.pad_to_max_length else None
        return self.objective.collator(
            tokenizer, vars(self.masking), self.rows.fit_documents, pad_to_multiple_of=multiple
        )

    def config(self, tokenizer: Any) -> Any:
        return make_config(self.model, self.objective, tokenizer, self.length, self.hub, self.past.checkpoint)


def _hub(model: ModelOptions, data: DataOptions) -> dict[str, Any]:
    return {"cache_dir": data.cache_dir, "revision": model.model_revision, "token": model.token}


def _stand_in(objective: Objective) -> Any:
    """For a tokenizer that is yet to be trained."""
    return train_wordpiece(["a"], 1000, True, objective.sentinels)


def _demo_defaults(past: ResumeState, model: ModelOptions, objective: Objective) -> dict[str, Any]:
    yields = {
        "vocab_size": model.tokenizer_name,
        "max_steps": "num_train_epochs" in past.chosen,
        "mlm_probability": not objective.takes("mlm_probability"),
    }
    return {name: v for name, v in (_FORMAT_1_DEMO if past.first_format else _DEMO).items() if not yields.get(name)}


def _start(asked: str | None, config: Any) -> str:
    """The one asked for, or the best that the config allows."""
    ours = architecture_named(config.model_type)
    lack = ours.missing_for_init(config) if ours else "a BERT or a ModernBERT"
    lacks = {"vectors": lack if ours and ours.takes_vectors else "a ModernBERT", "neighbours": lack, "normal": None}
    best = next(init for init, lack in lacks.items() if not lack)
    if asked and lacks[asked]:
        raise UsageError(f"init {asked} needs {lacks[asked]}; pass --init {best}")
    return asked or best


def _defaults(past: ResumeState, objective: Objective) -> dict[str, Any]:
    model, data = build(past.chosen, ModelOptions), build(past.chosen, DataOptions)
    config = load_config(model.config_source, _hub(model, data)) if model.config_source else None
    length = min(ROW_LENGTH, (config and max_positions(config)) or ROW_LENGTH)
    defaults = {
        **_ALWAYS,
        "objective": objective.name,
        "dtype": model.dtype,
        "packing": "stream",
        "max_seq_length": length,
    }
    if model.model_name_or_path:
        return defaults

    if not config:
        model = replace(model, size=model.size or "tiny", model_type=model.model_type or objective.model_type)
        length = objective.sequence_lengths.get(str(model.size), length)
        defaults |= {"size": model.size, "model_type": model.model_type, "max_seq_length": length}
    built = make_config(
        replace(model, tokenizer_name=None), objective, _stand_in(objective), 1, _hub(model, data), None
    )
    init = _start(model.init or ("normal" if past.first_format else None), built)
    rate = 1e-4 if config else model.preset.learning_rate(str(model.model_type), init)
    defaults |= {**_FROM_SCRATCH, "init": init, "learning_rate": rate * objective.learning_rate_factor}
    if not model.tokenizer_name:
        spec = tokenizer_spec(model, model.preset.vocab_size)
        defaults |= {"tokenizer_type": spec.kind, "vocab_size": spec.vocab_size, "do_lower_case": spec.lower_case}
        defaults |= {"strip_accents": False, "word_rule": spec.word_rule}
        if past.first_format:
            defaults |= {"strip_accents": spec.lower_case, "word_rule": None}
    if not {"train_file", "dataset_name"} & past.chosen.keys():
        defaults |= _demo_defaults(past, model, objective)
    return defaults


def _check(plan: PretrainPlan) -> None:
    """Meet every error that does not depend on the text."""
    if plan.data.dataset_name is not None and plan.run.train_file is not None:
        raise UsageError("give train_file or dataset_name, not both")
    if weights := plan.data.train_weights:
        if len(weights) != len(as_list(plan.run.train_file or ())):
            raise UsageError(f"train_weights needs one number for each train_file, and has {len(weights)}")
        if sampling_strategy(plan.checked) != "random":
            raise UsageError("train_weights draws rows at random; drop train_sampling_strategy")
    if plan.data.streaming and sampling_strategy(plan.checked) == "group_by_length":
        raise UsageError("a stream cannot be grouped by length")
    if plan.data.budget and not plan.trains:
        raise UsageError("a budget is for training; drop it, or do_train false")
    if not plan.data.dry_run:
        if plan.data.streaming and plan.checked.max_steps < 0 and not plan.data.budget:
            raise UsageError("a stream has no known length; say how long to train with --max_steps")
        refuse_unsupported(plan.checked, plan.objective)
    tokenizer = plan.tokenizer_or_stand_in()
    source = f"the config.json of {plan.model.config_source}" if plan.model.config_source else "the config"
    check_packing(config := plan.config(tokenizer), plan.rows)
    stored = str(config.dtype).removeprefix("torch.") if plan.model.model_name_or_path else None
    if (
        plan.trains
        and not plan.data.dry_run
        and (stored if plan.model.dtype == "auto" else plan.model.dtype) == "float16"
    ):
        raise UsageError(HALF_WEIGHTS)
    check_size(config, plan.objective.model_class, source)
    with warnings.catch_warnings(action="ignore"):
        plan.collator(tokenizer)


def plan_pretraining(given: Mapping[str, Any]) -> PretrainPlan:
    check_known(given, *PRETRAIN_OPTIONS, TrainingArguments)
    past = recall("train", given, "ckpt")
    objective = objective_named(build(past.chosen, ModelOptions).objective)
    options = resolve(past, _defaults(past, objective), evaluates_along_the_way=True)
    settings = (build(options, kind) for kind in PRETRAIN_OPTIONS[1:])
    plan = PretrainPlan(past, options, checked_arguments(past, options), objective, *settings)
    _check(plan)
    return plan
