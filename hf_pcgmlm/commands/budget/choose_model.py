"""What `--budget` chooses before the text is prepared: the model, the tokenizer, the batch size and the optimizer."""

import math
import os
from collections.abc import Sequence, Sized
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from shutil import which

import torch
from transformers import TrainingArguments
from transformers.utils import is_torch_tf32_available

from ...config import presets
from ...config.options import Values
from ...config.resolve import PretrainConfig
from ...config.trainer_options import DEFAULT_OPTIMIZER
from ...data.corpus.prepare import SAMPLE_CHARS
from ...data.reading.lines import COMPRESSED_ENDINGS
from ...data.reading.sources import Part
from ...data.tokenizing.kinds import suitable_kind
from ...model.architectures import Architecture, architecture_named, architecture_of
from ...model.io.loading import load_config
from ...objectives import objective_named
from ...training.arguments import sampling_strategy
from ...utils.devices import has_fast_float16, has_native_bfloat16
from ...utils.workers import cores_per_process
from ..build.arguments import is_sharded
from ..build.config import resolve_pretraining
from ..build.dataset import corpus_spec
from ..build.source_model import rebuilds_model
from .timing import estimate_tokens_per_second

_PREPARED_CHARACTERS_PER_SECOND = 2e6  # on two cores
_CHARACTERS_PER_TOKEN, _CHARACTERS_PER_VOCAB_ENTRY = 4, 200  # an entry needs that much text to be learnt
_MAX_CPU_BATCH = 32  # a CPU is no faster on more, and does not say when its memory is full
_MAX_WORKERS = 4
_MIN_GAIN_FROM_DOUBLING, _MIN_STEPS_OF_GROWN_BATCH = 1.5, 2000
_MIN_SECONDS_TO_COMPILE = 1200
_SCHEDULER_OPTIONS = {"lr_scheduler_type", "lr_scheduler_kwargs"}
_BATCH, _ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"


def _estimated_characters(part: Part) -> float:
    if path := getattr(part, "path", None):
        return os.path.getsize(path) * (3 if path.suffix.lower() in (*COMPRESSED_ENDINGS, ".parquet") else 1)
    dataset = getattr(part, "dataset", None)
    table = getattr(dataset, "data", None)
    if isinstance(dataset, Sized) and not hasattr(table, "nbytes"):
        return 0  # a list or a DataFrame is quick to count
    return math.inf if table is None else table.nbytes  # a stream does not tell its size


def count_characters(config: PretrainConfig, parts: Sequence[Part]) -> float:
    """Exact for a small corpus. For a large one it is an estimate from the stored size, or infinite for a stream."""
    if prepared := config.sources.prepared:
        return prepared.manifest.characters or math.inf
    estimate, count = sum(map(_estimated_characters, parts)), 0
    if SAMPLE_CHARS <= estimate < math.inf:
        return estimate
    for passage in corpus_spec(config).passages(parts):
        count += len(passage)
        if count >= SAMPLE_CHARS and estimate == math.inf:
            return math.inf
    return count


def _batch_options(config: PretrainConfig, args: TrainingArguments, batch_size: int) -> Values:
    """As many tokens per step, over all processes, as `batch_size` sequences of the presets' length have."""
    if {_BATCH, _ACCUMULATION} & config.sources.user.keys():
        return {}
    scale = presets.SEQUENCE_LENGTH / config.max_seq_length
    per_process = max(1, round(batch_size * scale / args.world_size))
    accumulation = math.ceil(per_process / max(1, _MAX_CPU_BATCH * scale)) if args.device.type == "cpu" else 1
    return {_BATCH: per_process // accumulation, **({_ACCUMULATION: accumulation} if accumulation > 1 else {})}


def _fit_in_memory(config: PretrainConfig, args: TrainingArguments) -> tuple[PretrainConfig, float]:
    """Trade batch size for gradient accumulation until a batch fits. Also returns the tokens per second."""
    while not (speed := estimate_tokens_per_second(config, args)) and config.sources.budget.get(_BATCH, 1) > 1:
        halved = config.trainer.per_device_train_batch_size // 2
        config = config.with_budget(**{_BATCH: halved, _ACCUMULATION: 2 * config.trainer.gradient_accumulation_steps})
    return config, speed


def _cpu_prefers_bfloat16(config: PretrainConfig, args: TrainingArguments, architecture: Architecture | None) -> bool:
    """Where bfloat16 is native, and for our encoders only: on a CPU, transformers' attention is slower in it."""
    if args.device.type != "cpu" or args.fp16 or "dtype" in config.sources.user or config.model.config_name:
        return False
    native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return architecture is not None and native and objective_named(config.model.objective).fills_masks


def _device_options(config: PretrainConfig, args: TrainingArguments) -> Values:
    """The fastest native number types of a GPU, and workers that keep it supplied."""
    if args.device.type != "cuda":
        return {}
    given, options = config.sources.user, dict[str, object]()
    if has_native_bfloat16(args.device):
        options |= {} if args.fp16 else {"bf16": True}
    elif has_fast_float16(args.device) and not args.bf16 and config.model.dtype == "float32":
        options |= {} if config.model.objective == "t5" else {"fp16": True}  # T5's activations overflow in float16
    if is_torch_tf32_available():
        options["tf32"] = True
    if workers := given.get("dataloader_num_workers", min(_MAX_WORKERS, cores_per_process() - 1)):
        options |= {"dataloader_num_workers": workers, "dataloader_persistent_workers": True}
    return options


def _grow_batch(
    config: PretrainConfig, args: TrainingArguments, speed: float, seconds: float, available: float
) -> tuple[PretrainConfig, float]:
    """Double the batch while kernel launches bound the step, so that more sequences cost little more time."""
    while args.device.type != "cpu" and _BATCH in config.sources.budget and _ACCUMULATION not in config.sources.budget:
        larger = config.with_budget(**{_BATCH: 2 * config.trainer.per_device_train_batch_size})
        needed = _MIN_STEPS_OF_GROWN_BATCH * larger.global_batch_size(args.world_size) * config.max_seq_length
        if min(available, 2 * speed * seconds) < needed:
            break
        faster = estimate_tokens_per_second(larger, args)
        if faster < _MIN_GAIN_FROM_DOUBLING * speed or faster * seconds < needed:
            break
        config, speed = larger, faster
    return config, speed


def _compilation_pays(config: PretrainConfig, args: TrainingArguments, seconds: float) -> bool:
    """Only our masked LMs keep to few shapes. Triton needs a recent card, and a C compiler."""
    is_ours = not config.model.config_name and architecture_named(config.model.model_type) is not None
    suits = is_ours and config.model.objective == "mlm" and not is_sharded(args) and not args.full_determinism
    can_compile = has_native_bfloat16(args.device) and find_spec("triton") and (which("gcc") or which("clang"))
    return bool(suits and can_compile) and seconds >= _MIN_SECONDS_TO_COMPILE


def _preset_options(
    config: PretrainConfig,
    args: TrainingArguments,
    preset: presets.BudgetPreset,
    characters: float,
    sample: list[str] | None,
) -> Values:
    """The options of a preset, without those that the user's own options rule out."""
    given = config.sources.user
    vocab_size = int(min(preset.vocab_size, max(1000, round(characters / _CHARACTERS_PER_VOCAB_ENTRY, -3))))
    options = {**presets.BUDGET_RECIPE, "size": preset.size, "num_layers": preset.num_layers, "dropout": 0.0}
    options |= {**_batch_options(config, args, preset.batch_size), "vocab_size": vocab_size}
    if sample is not None:
        options["tokenizer_type"] = suitable_kind(sample, given.get("vocab_size", vocab_size))
    options["learning_rate"] = preset.learning_rate
    if _cpu_prefers_bfloat16(config, args, architecture_named(given.get("model_type", options["model_type"]))):
        options["bf16"] = True
    if is_sharded(args) or args.optim_args:
        options["optim"] = DEFAULT_OPTIMIZER
    ruled_out = {
        "size num_layers dropout model_type learning_rate": config.model.config_name,
        "num_layers": "size" in given,
        "vocab_size": config.model.tokenizer_name,
        "decay_share": _SCHEDULER_OPTIONS & given.keys(),
        "model_type learning_rate mlm_probability": not objective_named(config.model.objective).fills_masks,
        "learning_rate": given.get("model_type", options["model_type"]) != options["model_type"] or "optim" in given,
    }
    dropped = {name for names, reason in ruled_out.items() if reason for name in names.split()}
    return {name: value for name, value in options.items() if name not in dropped}


def _choose_preset(
    config: PretrainConfig, args: TrainingArguments, parts: Sequence[Part], seconds: float, characters: float
) -> tuple[PretrainConfig, float]:
    """The largest preset that there is enough time and text for, and the tokens that it would train on."""
    given, sample = config.sources.user, None
    candidates = [preset for preset in presets.BUDGET_PRESETS if preset.size == given.get("size", preset.size)]
    if "size" in given or config.model.config_name:
        candidates = candidates[:1] or [presets.BUDGET_PRESETS[-1]]
    if not (config.model.tokenizer_name or "tokenizer_type" in given):
        sample = [text[:2000] for text in islice(corpus_spec(config).passages(parts), 100) if isinstance(text, str)]

    def timed(preset: presets.BudgetPreset) -> tuple[PretrainConfig, float]:
        choices = {**config.sources.budget, **_preset_options(config, args, preset, characters, sample)}
        candidate, speed = _fit_in_memory(resolve_pretraining(replace(config.sources, budget=choices)), args)
        candidate, speed = _grow_batch(candidate, args, speed, seconds, available)
        return candidate, seconds * speed

    available = presets.MAX_EPOCHS_WITHOUT_DROPOUT * characters / _CHARACTERS_PER_TOKEN
    best = timed(candidates[0])
    for preset in candidates[1:]:
        # On a CPU a larger model is no faster, which saves timing it. On a GPU its larger batch may make it faster.
        at_most = min(best[1], available) if args.device.type == "cpu" else available
        if at_most < preset.min_tokens or (larger := timed(preset))[1] < preset.min_tokens:
            break
        best = larger
    chosen, tokens = best
    if _compilation_pays(chosen, args, min(seconds, seconds * available / max(1.0, tokens))):
        chosen = chosen.with_budget(torch_compile=True)
    return chosen, tokens


def _choose_adaptation(
    config: PretrainConfig, args: TrainingArguments, seconds: float, characters: float
) -> tuple[PretrainConfig, float]:
    """The settings for a pretrained model, and the tokens that it would train on. Its shape is the user's to choose."""
    if config.model.objective == "mlm":
        recipe = dict(presets.ADAPTATION_RECIPE)
        if _SCHEDULER_OPTIONS & config.sources.user.keys():
            del recipe["decay_share"]
        config = config.with_budget(**recipe)
    source = load_config(str(config.model.model_name_or_path), config.hub)
    if _cpu_prefers_bfloat16(config, args, architecture_of(source)):
        config = config.with_budget(bf16=True)
    tokens = seconds * estimate_tokens_per_second(config, args)
    available = presets.MAX_ADAPTATION_EPOCHS * characters / _CHARACTERS_PER_TOKEN
    is_rebuilt = rebuilds_model(config.model, config.hub)
    batch_size, learning_rate = presets.adaptation_preset(source.hidden_size, min(tokens, available), is_rebuilt)
    config = config.with_budget(**_batch_options(config, args, batch_size), learning_rate=learning_rate)
    return _fit_in_memory(config, args)[0], tokens


def choose_model(
    config: PretrainConfig, args: TrainingArguments, parts: Sequence[Part], seconds: float
) -> tuple[PretrainConfig, float]:
    """Returns the configuration with these choices, and a first estimate of the tokens that there is time for."""
    characters = count_characters(config, parts)
    choices = {"save_as": "stock", **_device_options(config, args)}
    if objective_named(config.model.objective).takes("eval_mlm_probability"):
        choices["eval_mlm_probability"] = 0.15
    too_large = max(4 * SAMPLE_CHARS, seconds / 4 * _PREPARED_CHARACTERS_PER_SECOND) < characters < math.inf
    can_stream = not config.data.max_train_samples and sampling_strategy(args) != "group_by_length"
    if too_large and can_stream and "num_train_epochs" not in config.sources.user:
        choices["streaming"] = True
    config = config.with_budget(**choices)
    if not config.sources.prepared:
        seconds -= min(seconds / 2, (SAMPLE_CHARS if too_large else characters) / _PREPARED_CHARACTERS_PER_SECOND)
    if config.model.model_name_or_path:
        return _choose_adaptation(config, args, seconds, characters)
    return _choose_preset(config, args, parts, seconds, characters)
