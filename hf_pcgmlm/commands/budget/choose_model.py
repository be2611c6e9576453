"""What `--budget` chooses before the text is prepared: the size, the batch size and the precision."""

import math
import os
from collections.abc import Sequence, Sized
from dataclasses import replace
from importlib.util import find_spec
from shutil import which

from transformers import TrainingArguments
from transformers.utils import is_torch_tf32_available

from ...config import presets
from ...config.options import Values
from ...config.resolve import PretrainConfig
from ...data.corpus.prepare import SAMPLE_CHARS
from ...data.reading.lines import COMPRESSED_ENDINGS
from ...data.reading.sources import Part
from ...model.architectures import architecture_named
from ...model.io.loading import load_config
from ...training.arguments import sampling_strategy
from ...utils.devices import FAILS_UNDER_AUTOCAST, cpu_has_bfloat16, has_fast_float16, has_native_bfloat16
from ...utils.workers import cores_per_process
from ..common.arguments import is_sharded
from ..pretrain.config import resolve_pretraining
from ..pretrain.dataset import corpus_spec
from .timing import estimate_tokens_per_second

_PREPARED_CHARACTERS_PER_SECOND = 2e6  # on two cores
_CHARACTERS_PER_TOKEN = 4
_MAX_CPU_BATCH = 32  # a CPU is no faster on more, and does not say when its memory is full
_MAX_WORKERS = 4
_MIN_GAIN_FROM_DOUBLING, _MIN_STEPS_OF_GROWN_BATCH = 1.5, 2000
_MIN_SECONDS_TO_COMPILE = 1200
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
    """Count the characters of a small corpus. A large one is estimated from its stored size; a stream is infinite."""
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
    """Return the batch options that give a step as many tokens as `batch_size` sequences of the presets' length."""
    if {_BATCH, _ACCUMULATION} & config.sources.user.keys():
        return {}
    scale = presets.SEQUENCE_LENGTH / config.max_seq_length
    per_process = max(1, round(batch_size * scale / args.world_size))
    accumulation = math.ceil(per_process / max(1, _MAX_CPU_BATCH * scale)) if args.device.type == "cpu" else 1
    return {_BATCH: per_process // accumulation, **({_ACCUMULATION: accumulation} if accumulation > 1 else {})}


def _fit_in_memory(config: PretrainConfig, args: TrainingArguments) -> tuple[PretrainConfig, float]:
    """Trade batch size for gradient accumulation until a batch fits. Also returns the tokens per second."""
    while not (speed := estimate_tokens_per_second(config, args)) and config.sources.choices.get(_BATCH, 1) > 1:
        halved = config.trainer.per_device_train_batch_size // 2
        config = config.with_choices(**{_BATCH: halved, _ACCUMULATION: 2 * config.trainer.gradient_accumulation_steps})
    return config, speed


def _can_mix_precision(config: PretrainConfig) -> bool:
    source = config.model.config_source
    return (load_config(source, config.hub) if source else config.model).model_type not in FAILS_UNDER_AUTOCAST


def cpu_precision(config: PretrainConfig, args: TrainingArguments) -> Values:
    """Return the option for bfloat16 on a CPU that has it, unless the model or the user's options rule that out."""
    is_free = config.model.objective == "mlm" and not args.fp16 and "dtype" not in config.sources.user
    has_it = args.device.type == "cpu" and cpu_has_bfloat16()
    return {"bf16": True} if has_it and is_free and _can_mix_precision(config) else {}


def _device_options(config: PretrainConfig, args: TrainingArguments) -> Values:
    """Return the fastest native number types of the device, and for a GPU the workers that keep it supplied."""
    if args.device.type != "cuda":
        return cpu_precision(config, args)
    given, options, mixes = config.sources.user, dict[str, object](), _can_mix_precision(config)
    if has_native_bfloat16(args.device):
        options |= {"bf16": True} if mixes and not args.fp16 else {}
    elif mixes and has_fast_float16(args.device) and not args.bf16 and config.model.dtype == "float32":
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
    while (
        args.device.type != "cpu" and _BATCH in config.sources.choices and _ACCUMULATION not in config.sources.choices
    ):
        larger = config.with_choices(**{_BATCH: 2 * config.trainer.per_device_train_batch_size})
        needed = _MIN_STEPS_OF_GROWN_BATCH * larger.global_batch_size(args.world_size) * config.max_seq_length
        if min(available, 2 * speed * seconds) < needed:
            break
        faster = estimate_tokens_per_second(larger, args)
        if faster < _MIN_GAIN_FROM_DOUBLING * speed or faster * seconds < needed:
            break
        config, speed = larger, faster
    return config, speed


def _compilation_pays(config: PretrainConfig, args: TrainingArguments, seconds: float) -> bool:
    """Return whether to compile. That needs one of our masked LMs, which use few shapes, Triton and a C compiler."""
    is_ours = not config.model.config_name and architecture_named(config.model.model_type) is not None
    suits = is_ours and config.model.objective == "mlm" and not is_sharded(config.values) and not args.full_determinism
    can_compile = has_native_bfloat16(args.device) and find_spec("triton") and (which("gcc") or which("clang"))
    return bool(suits and can_compile) and seconds >= _MIN_SECONDS_TO_COMPILE


def _preset_options(config: PretrainConfig, args: TrainingArguments, preset: presets.BudgetPreset) -> Values:
    """Return the options of a preset, without those that the user's own options rule out."""
    given, options = config.sources.user, dict(_batch_options(config, args, preset.batch_size))
    if not config.model.tokenizer_name:
        options["vocab_size"] = preset.vocab_size
    if not config.model.config_name and "size" not in given:
        options |= {"size": preset.size, "num_layers": preset.num_layers}
    if config.model.model_type == "modernbert" and "optim" not in given:
        options["learning_rate"] = preset.learning_rate
    return options


def _choose_preset(
    config: PretrainConfig, args: TrainingArguments, seconds: float, characters: float
) -> tuple[PretrainConfig, float]:
    """Choose the largest preset that there is time and text for. Also returns the tokens there is time for."""
    given = config.sources.user
    candidates = [preset for preset in presets.BUDGET_PRESETS if preset.size == given.get("size", preset.size)]
    if "size" in given or config.model.config_name:
        candidates.sort(key=lambda preset: preset.num_layers != given.get("num_layers"))
        candidates = candidates[:1] or [presets.BUDGET_PRESETS[-1]]

    def timed(preset: presets.BudgetPreset) -> tuple[PretrainConfig, float]:
        choices = {**config.sources.choices, **_preset_options(config, args, preset)}
        candidate, speed = _fit_in_memory(resolve_pretraining(replace(config.sources, choices=choices)), args)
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
        chosen = chosen.with_choices(torch_compile=True)
    return chosen, tokens


def _choose_adaptation(
    config: PretrainConfig, args: TrainingArguments, seconds: float, characters: float
) -> tuple[PretrainConfig, float]:
    """Choose a batch size that leaves a pretrained model 1,000 steps. Also returns the tokens there is time for."""
    tokens = seconds * estimate_tokens_per_second(config, args)
    usable = min(tokens, presets.MAX_ADAPTATION_EPOCHS * characters / _CHARACTERS_PER_TOKEN)
    batch_size = next((size for size in (256, 128, 64, 32, 16) if usable >= 1000 * size * presets.SEQUENCE_LENGTH), 8)
    return _fit_in_memory(config.with_choices(**_batch_options(config, args, batch_size)), args)[0], tokens


def choose_model(
    config: PretrainConfig, args: TrainingArguments, parts: Sequence[Part], seconds: float
) -> tuple[PretrainConfig, float]:
    """Returns the configuration with these choices, and a first estimate of the tokens that there is time for."""
    characters = count_characters(config, parts)
    choices = dict(_device_options(config, args))
    too_large = max(4 * SAMPLE_CHARS, seconds / 4 * _PREPARED_CHARACTERS_PER_SECOND) < characters < math.inf
    can_stream = not config.data.max_train_samples and sampling_strategy(args) != "group_by_length"
    if too_large and can_stream and "num_train_epochs" not in config.sources.user:
        choices["streaming"] = True
    config = config.with_choices(**choices)
    if not config.sources.prepared:
        seconds -= min(seconds / 2, (SAMPLE_CHARS if too_large else characters) / _PREPARED_CHARACTERS_PER_SECOND)
    return (_choose_adaptation if config.model.model_name_or_path else _choose_preset)(
        config, args, seconds, characters
    )
