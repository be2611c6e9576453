"""What `train --budget` chooses: first the size, the batch size and the precision, and then the steps."""

import math
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import cycle, islice
from shutil import which
from typing import NamedTuple

from transformers import PreTrainedModel, TrainingArguments
from transformers.utils import is_torch_tf32_available

from ..data.corpus.prepare import SAMPLE_CHARS
from ..model.architectures import architecture_named
from ..options.base import Values
from ..options.defaults import (
    BUDGET_PRESETS,
    MAX_ADAPTATION_EPOCHS,
    MAX_EPOCHS_WITHOUT_DROPOUT,
    SEQUENCE_LENGTH,
    BudgetPreset,
)
from ..options.pretraining import PretrainOptions
from ..readers.sources import Part, stored_characters
from ..training.arguments import sampling_strategy
from ..training.budget import (
    TIMED_EVAL_EXAMPLES,
    Evaluation,
    Throughput,
    evaluations_in,
    fill_budget,
    is_out_of_memory,
    measure_throughput,
    time_batch,
)
from ..training.devices import FAILS_UNDER_AUTOCAST, broadcast, has_fast_float16, has_native_bfloat16, max_over_ranks
from ..training.objectives import Batch, objective_named
from ..training.run import Run
from ..utils.display import duration
from ..utils.process import cores_per_process
from .config import InitialCheckpoints, build_model_config
from .data import PretrainingData, corpus_spec, find_parts, placeholder_tokenizer
from .model import untrained_model
from .recipe import check_pretraining, cpu_precision, most_epochs, tokenizer_choices, with_defaults

_PREPARATION_SHARE = 0.25  # of the budget: the most that preparing the text may take
# A low estimate, which holds beside a busy process. Training a tokenizer gains little from many cores.
_CHARACTERS_PER_CORE_SECOND, _MOST_USEFUL_CORES = 0.25e6, 8
_FEWEST_PREPARED_CHARACTERS = 2_000_000
_CHARACTERS_PER_TOKEN = 4
_CPU_PROBE_BATCH = 16
_MAX_CPU_BATCH = 32  # a CPU is no faster on more, and does not say when its memory is full
_MAX_WORKERS = 4
_MIN_GAIN_FROM_DOUBLING, _MIN_STEPS_OF_GROWN_BATCH = 1.5, 2000
_MIN_SECONDS_TO_COMPILE = 1200
_EVALUATION_SHARE, _MIN_EVAL_EXAMPLES, _MAX_EVALUATIONS = 0.03, 2048, 8


def count_characters(options: PretrainOptions, parts: Sequence[Part]) -> float:
    """Count the characters of a small corpus. A large one is estimated from its stored size; a stream is infinite."""
    if prepared := options.prepared:
        return prepared.manifest.characters or math.inf
    estimate, count = sum(map(stored_characters, parts)), 0
    if SAMPLE_CHARS <= estimate < math.inf:
        return estimate
    for passage in corpus_spec(options).passages(parts):
        count += len(passage)
        if count >= SAMPLE_CHARS and estimate == math.inf:
            return math.inf
    return count


def estimate_tokens_per_second(options: PretrainOptions, initial: InitialCheckpoints, args: TrainingArguments) -> float:
    """Time a few steps on made-up sequences, over all processes. Returns 0 if a batch does not fit in memory."""
    objective, batch_size = objective_named(options.objective), options.per_device_train_batch_size
    if args.device.type == "cpu":
        batch_size = min(batch_size, _CPU_PROBE_BATCH)
    tokenizer = initial.named_tokenizer(options) or placeholder_tokenizer(objective.sentinels)
    config = build_model_config(options, initial, tokenizer)
    config.vocab_size = options.vocab_size or config.vocab_size
    token = next(i for i in range(len(tokenizer)) if i not in tokenizer.all_special_ids)
    with warnings.catch_warnings(action="ignore"):  # they would be about the placeholder
        collator = objective.collator(tokenizer, {**options.masking, "final_mlm_probability": None}, seed=0)
    batch = dict(collator([[token] * options.max_seq_length] * batch_size))
    try:
        speed = batch_size * options.max_seq_length / time_batch(untrained_model(options, config), batch, options, args)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        speed = 0.0
    return 0.0 if max_over_ranks(not speed) else broadcast(speed * args.world_size)


class SizedRun(NamedTuple):
    options: PretrainOptions  # with the choices, and still without the defaults
    tokens: float  # that there is time for


class _Sizer:
    """Tries sizes on this machine. It gets the options before their defaults, so what is None is free to choose."""

    def __init__(
        self,
        options: PretrainOptions,
        initial: InitialCheckpoints,
        args: TrainingArguments,
        seconds: float,
        characters: float,
    ) -> None:
        self.options, self.initial, self.args, self.seconds = options, initial, args, seconds
        self.text_tokens, self.draft = characters / _CHARACTERS_PER_TOKEN, with_defaults(options, initial)
        self.is_batch_free = options.per_device_train_batch_size is None and options.gradient_accumulation_steps is None

    def _speed(self, options: PretrainOptions) -> float:
        return estimate_tokens_per_second(with_defaults(options, self.initial), self.initial, self.args)

    def _with_batch(self, options: PretrainOptions, batch_size: int) -> tuple[PretrainOptions, float]:
        """Give a step as many tokens as `batch_size` sequences of the presets' length. Also returns the speed.

        What does not fit in memory at once is accumulated.
        """
        if not self.is_batch_free:
            return options, self._speed(options)
        scale = SEQUENCE_LENGTH / self.draft.max_seq_length
        per_process = max(1, round(batch_size * scale / self.args.world_size))
        parts = math.ceil(per_process / max(1, _MAX_CPU_BATCH * scale)) if self.args.device.type == "cpu" else 1
        size = per_process // parts
        while True:
            options = options.choose(per_device_train_batch_size=size)
            if parts > 1:
                options = options.choose(gradient_accumulation_steps=parts)
            if (speed := self._speed(options)) or size == 1:
                return options, speed
            size, parts = size // 2, 2 * parts

    def _with_larger_batch(
        self, options: PretrainOptions, speed: float, usable: float
    ) -> tuple[PretrainOptions, float]:
        """Double the batch while kernel launches bound the step, so that more sequences cost little more time."""
        while self.args.device.type != "cpu" and self.is_batch_free and options.gradient_accumulation_steps is None:
            size = 2 * options.per_device_train_batch_size
            needed = _MIN_STEPS_OF_GROWN_BATCH * size * self.args.world_size * self.draft.max_seq_length
            if min(usable, 2 * speed * self.seconds) < needed:
                break
            larger = options.choose(per_device_train_batch_size=size)
            faster = self._speed(larger)
            if faster < _MIN_GAIN_FROM_DOUBLING * speed or faster * self.seconds < needed:
                break
            options, speed = larger, faster
        return options, speed

    def _try(self, preset: BudgetPreset, usable: float) -> SizedRun:
        """Time a preset, without those of its options that the user's own rule out."""
        options = self.options
        if not self.initial.tokenizer:
            options = options.choose(vocab_size=preset.vocab_size)
        if not self.initial.config and self.options.size is None:
            options = options.choose(size=preset.size, num_layers=preset.num_layers)
        if self.draft.model_type == "modernbert" and self.options.optim is None:
            options = options.choose(learning_rate=preset.learning_rate)
        options, speed = self._with_larger_batch(*self._with_batch(options, preset.batch_size), usable)
        return SizedRun(options, self.seconds * speed)

    def _compilation_pays(self, seconds: float) -> bool:
        """Compiling needs one of our masked LMs, which use few shapes, and Triton and a C compiler."""
        draft, args = self.draft, self.args
        is_ours = not self.initial.config and architecture_named(draft.model_type) is not None
        suits = is_ours and draft.objective == "mlm" and not draft.is_sharded and not args.full_determinism
        can_compile = has_native_bfloat16(args.device) and find_spec("triton") and (which("gcc") or which("clang"))
        return bool(suits and can_compile) and seconds >= _MIN_SECONDS_TO_COMPILE

    def for_new_model(self) -> SizedRun:
        """Choose the largest preset that there is time and text for."""
        size, usable = self.options.size, MAX_EPOCHS_WITHOUT_DROPOUT * self.text_tokens
        candidates = [preset for preset in BUDGET_PRESETS if size in (None, preset.size)]
        if size or self.initial.config:
            candidates.sort(key=lambda preset: preset.num_layers != self.options.num_layers)
            candidates = candidates[:1] or [BUDGET_PRESETS[-1]]
        best = self._try(candidates[0], usable)
        for preset in candidates[1:]:
            # On a CPU a larger model is no faster, which saves timing it. On a GPU its larger batch may make it faster.
            at_most = min(best.tokens, usable) if self.args.device.type == "cpu" else usable
            if at_most < preset.min_tokens or (larger := self._try(preset, usable)).tokens < preset.min_tokens:
                break
            best = larger
        if self._compilation_pays(self.seconds * min(1.0, usable / max(1.0, best.tokens))):
            return SizedRun(best.options.choose(torch_compile=True), best.tokens)
        return best

    def for_pretrained_model(self) -> SizedRun:
        """Choose a batch size that leaves the model 1,000 steps."""
        tokens = self.seconds * self._speed(self.options)
        usable = min(tokens, MAX_ADAPTATION_EPOCHS * self.text_tokens)
        batch_size = next((size for size in (256, 128, 64, 32, 16) if usable >= 1000 * size * SEQUENCE_LENGTH), 8)
        return SizedRun(self._with_batch(self.options, batch_size)[0] if self.is_batch_free else self.options, tokens)


def _device_choices(options: PretrainOptions, args: TrainingArguments, model_type: str | None) -> Values:
    """Return the fastest native number types of the device, and for a GPU the workers that keep it supplied."""
    if args.device.type != "cuda":
        return cpu_precision(options, args, model_type)
    choices: dict[str, object] = {}
    can_mix = model_type not in FAILS_UNDER_AUTOCAST and not (args.fp16 or args.bf16)
    if can_mix and has_native_bfloat16(args.device):
        choices["bf16"] = True
    elif can_mix and has_fast_float16(args.device) and options.dtype == "float32" and options.objective != "t5":
        choices["fp16"] = True  # T5's activations overflow in float16
    if is_torch_tf32_available():
        choices["tf32"] = True
    workers = options.dataloader_num_workers
    if workers is None:
        workers = min(_MAX_WORKERS, cores_per_process() - 1)
    if workers:
        choices |= {"dataloader_num_workers": workers, "dataloader_persistent_workers": True}
    return choices


def choose_size(
    options: PretrainOptions,
    initial: InitialCheckpoints,
    args: TrainingArguments,
    parts: Sequence[Part],
    seconds: float,
) -> SizedRun:
    """Make the choices that come before the text is prepared. A text that would take too long for that is streamed."""
    draft = with_defaults(options, initial)
    characters = count_characters(draft, parts)
    options = options.choose(**_device_choices(options, args, (initial.stored_config or draft).model_type))
    if not options.prepared:
        speed = _CHARACTERS_PER_CORE_SECOND * min(max(2, cores_per_process()), _MOST_USEFUL_CORES)
        affordable = max(_FEWEST_PREPARED_CHARACTERS, int(round(_PREPARATION_SHARE * seconds * speed, -6)))
        can_stream = not (options.max_train_samples or options.num_train_epochs)
        if affordable < characters < math.inf and can_stream and sampling_strategy(args) != "group_by_length":
            options = options.choose(streaming=True)
        if options.streaming and affordable < min(characters, SAMPLE_CHARS):
            options = options.choose(prepared_characters=affordable)
        prepared = min(characters, options.prepared_characters or SAMPLE_CHARS) if options.streaming else characters
        seconds -= min(seconds / 2, prepared / speed / 2)  # on an idle machine
    sizer = _Sizer(options, initial, args, seconds, characters)
    return sizer.for_pretrained_model() if initial.model else sizer.for_new_model()


def prepare_text(run: Run[PretrainOptions], initial: InitialCheckpoints) -> tuple[PretrainingData, float]:
    """Settle the options that the text is prepared by, and prepare it. Also returns the tokens that a budget allows."""
    check_pretraining(run.options, initial, run.args)
    parts, tokens = find_parts(run.options, run.args), 0.0
    if run.options.is_new_run:
        if run.options.budget:
            run.options, tokens = choose_size(run.options, initial, run.args, parts[0], run.seconds_left())
        run.choose(**tokenizer_choices(run.options, initial, parts[0]))
    run.options = with_defaults(run.options, initial)
    return PretrainingData(run.options, initial, run.args, parts), tokens


def _plan_evaluation(run: Run[PretrainOptions], data: PretrainingData, speed: Throughput) -> Evaluation:
    """Keep evaluation to a small share of the budget."""
    options, share = run.options, _EVALUATION_SHARE * run.budget_seconds
    examples = min(data.summary["validation_rows"], options.max_eval_samples or math.inf)
    if not examples or not options.do_eval:
        return Evaluation()
    affordable = max(_MIN_EVAL_EXAMPLES, int(share / speed.seconds_per_eval_example))
    if examples > affordable and not options.max_eval_samples:
        examples = affordable
        run.choose(max_eval_samples=affordable)
    seconds = examples * speed.seconds_per_eval_example
    count: float = min(_MAX_EVALUATIONS, int(share / seconds))
    if options.is_chosen("eval_strategy", "eval_steps", "load_best_model_at_end"):
        per_epoch = data.epoch_size / options.global_batch_size(run.args.world_size) + 1
        count = evaluations_in(options, run.budget_seconds, per_epoch, speed.seconds_per_step, seconds)
    elif count < 2:
        count = 0
        run.choose(eval_strategy="no")
    else:
        run.choose(eval_steps=math.ceil(1000 / count) / 1000)
    before = seconds if options.model_name_or_path or data.has_several_validation_sets else 0.0
    after = 2 * seconds if data.has_several_validation_sets else seconds  # each file, and all together
    return Evaluation(
        before, count * seconds, after, data.split("validation", TIMED_EVAL_EXAMPLES * run.args.world_size)
    )


def most_steps(options: PretrainOptions, data: PretrainingData, processes: int) -> float:
    """Return the steps after which more would only repeat the text too often."""
    if data.epoch_size == math.inf:
        return math.inf
    return most_epochs(options) * math.ceil(data.epoch_size / options.global_batch_size(processes))


def choose_steps(run: Run[PretrainOptions], model: PreTrainedModel, data: PretrainingData) -> None:
    """Fill what is left of the budget with steps and evaluations."""
    options = run.options
    collator = objective_named(options.objective).collator(
        data.tokenizer, {**options.masking, "final_mlm_probability": None}, options.fit_documents, seed=0
    )

    def batch_of(size: int) -> Batch:
        return dict(collator(list(islice(cycle(data.sample(size)), size))))

    speed, limit = (
        measure_throughput(model, batch_of, options, run.args),
        most_steps(options, data, run.args.world_size),
    )
    if fill_budget(run, speed, _plan_evaluation(run, data, speed), limit) > limit:
        run.notes.append(
            f"the text is too small for {duration(run.budget_seconds)}: the run stops after {most_epochs(options)} "
            f"epochs, in about {duration(limit * speed.seconds_per_step)}. More text would give a better model"
        )
