"""How fast this machine trains. Every process calls these functions, and gets the first one's answer."""

import gc
import math
import tempfile
import time
import warnings
from dataclasses import dataclass

import torch
from transformers import PrinterCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...config.resolve import PretrainConfig
from ...config.trainer_options import MUON
from ...objectives import objective_named
from ...training.distributed import broadcast, max_over_ranks
from ...training.fast_path import FastPath
from ...training.optimizers import muon_for
from ...training.trainer import PCGMLMTrainer
from ..common.train import is_out_of_memory
from ..pretrain.dataset import named_tokenizer, placeholder_tokenizer
from ..pretrain.model import build_model, model_config_for
from ..pretrain.setup import PretrainingSetup

_CPU_PROBE_BATCH, _WARMUP_STEPS, _MIN_TIMED_STEPS, _TIMED_EVAL_EXAMPLES = 16, 2, 3, 64
_CPU_PROBE_STEPS, _ACCELERATOR_PROBE_STEPS, _TIMED_EVAL_BATCHES = 2, 5, 8
_MIN_COMPILE_SECONDS = 5.0


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.monotonic()


def _probe(config: PretrainConfig, args: TrainingArguments) -> float:
    objective, options, device = objective_named(config.model.objective), config.trainer, args.device
    tokenizer = named_tokenizer(config) or placeholder_tokenizer(objective.sentinels)
    model_config = model_config_for(config, tokenizer)
    model_config.vocab_size = config.model.vocab_size or model_config.vocab_size
    model = build_model(config, model_config, None).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True)  # its state takes memory too
    if device.type != "cpu" and options.optim == MUON:  # a large share of a small model's kernel launches
        optimizer = muon_for(model, args)
    # DDP keeps a copy of the gradients in its buckets, and a second one while it rebuilds them after the first step.
    buckets = [torch.empty_like(parameter) for parameter in model.parameters() for _ in range(2) if args.world_size > 1]
    batch_size = options.per_device_train_batch_size
    if device.type == "cpu":
        batch_size = min(batch_size, _CPU_PROBE_BATCH)
    token = next(i for i in range(len(tokenizer)) if i not in tokenizer.all_special_ids)
    with warnings.catch_warnings(action="ignore"):  # they would be about the placeholder
        collator = objective.collator(tokenizer, {**vars(config.masking), "final_mlm_probability": None}, seed=0)
    batch = collator([[token] * config.max_seq_length] * batch_size).to(device)
    dtype = torch.float16 if options.fp16 else torch.bfloat16

    def time_after(steps: int) -> float:
        for _ in range(steps):
            with torch.autocast(device.type, dtype, options.bf16 or options.fp16):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
        return _now(device)

    steps = _CPU_PROBE_STEPS if device.type == "cpu" else _ACCELERATOR_PROBE_STEPS
    start = time_after(_WARMUP_STEPS)
    seconds = time_after(steps) - start
    buckets.clear()
    return steps * batch_size * config.max_seq_length * args.world_size / seconds


def estimate_tokens_per_second(config: PretrainConfig, args: TrainingArguments) -> float:
    """Time a few steps on made-up sequences, over all processes. Returns 0 if a batch does not fit in memory."""
    try:
        speed = _probe(config, args)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        speed = 0.0
    return 0.0 if max_over_ranks(not speed) else broadcast(speed)


@dataclass(frozen=True)
class Throughput:
    seconds_per_step: float
    seconds_per_eval_example: float
    seconds_to_start_eval: float = 0.0  # spent once in each evaluation, on starting its workers
    seconds_to_start: float = 0.0  # spent once in the run, on the same


class _Stopwatch(TrainerCallback):
    """Times the steps. It waits for the device only at the start and the end, as the host of a real run works ahead."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.start, self.seconds_per_step = seconds, 0.0, 0.0
        self.first_step, self.last_end, self.shortest = _WARMUP_STEPS + 1, -math.inf, math.inf
        self.eval_times: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.begun = self.first_batch = time.monotonic()

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.global_step == 0:
            self.first_batch = time.monotonic()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        now = time.monotonic()
        took, self.last_end = now - self.last_end, now
        self.shortest = min(self.shortest, took)
        if args.torch_compile and broadcast(took > self.shortest + _MIN_COMPILE_SECONDS):
            self.first_step = max(self.first_step, state.global_step)  # a new shape was compiled, so start again
        steps = state.global_step - self.first_step
        if steps == 0:
            self.start = _now(args.device)
        elif steps >= _MIN_TIMED_STEPS and broadcast(now - self.start >= self.seconds):
            self.seconds_per_step = (_now(args.device) - self.start) / steps
            control.should_training_stop = True

    def on_prediction_step(self, args: TrainingArguments, *_: object, **__: object) -> None:
        self.eval_times.append(_now(args.device))


def evaluation_starts_slowly(args: TrainingArguments) -> bool:
    return args.dataloader_num_workers > 0 or args.device.type != "cpu"


def _time_evaluation(trainer: PCGMLMTrainer, setup: PretrainingSetup, stopwatch: _Stopwatch) -> tuple[float, float]:
    """The seconds for each example, and those that an evaluation takes besides."""
    args, examples = trainer.args, _TIMED_EVAL_EXAMPLES
    if starts_slowly := evaluation_starts_slowly(args):
        examples = max(examples, _TIMED_EVAL_BATCHES * args.eval_batch_size)
    if not (sample := setup.data.split("validation", examples * args.world_size)):
        return 0.0, 0.0
    if args.device.type != "cpu":
        trainer.evaluate(sample)  # loads the kernels, and compiles, which the real run does not do again
        stopwatch.eval_times.clear()
    start = time.monotonic()
    trainer.evaluate(sample)
    seconds, times = time.monotonic() - start, stopwatch.eval_times
    if not starts_slowly:
        return seconds / len(sample) + 1e-9, 0.0
    working = (times[-1] - times[0]) / max(1, len(times) - 1) * len(times)
    return working / len(sample) + 1e-9, max(0.0, seconds - working)


def measure_throughput(config: PretrainConfig, setup: PretrainingSetup, seconds: float) -> Throughput:
    """Run the real trainer on the real data for about this long, and throw away what it learns."""
    values = {
        **setup.schedule(config).trainer_values(setup.data.summary["validation_rows"] > 0),
        **dict.fromkeys(("logging_strategy", "eval_strategy", "save_strategy"), "no"),
        **dict.fromkeys(("push_to_hub", "eval_on_start", "load_best_model_at_end"), False),
        **{"report_to": "none", "disable_tqdm": True, "max_steps": 10**9},
    }
    with tempfile.TemporaryDirectory() as folder:
        trainer, stopwatch = setup.trainer({**values, "output_dir": folder}), _Stopwatch(seconds)
        trainer.remove_callback(PrinterCallback)
        trainer.remove_callback(FastPath)
        trainer.signals.enabled = False  # there is nothing to save yet
        trainer.add_callback(stopwatch)
        trainer.train()
        evaluation = _time_evaluation(trainer, setup, stopwatch)
    del trainer
    gc.collect()  # frees the model before the real one is built
    return broadcast(Throughput(stopwatch.seconds_per_step, *evaluation, stopwatch.first_batch - stopwatch.begun))
