"""How fast this machine trains. Every process calls these functions, and gets the first one's answer."""

import gc
import tempfile
import time
import warnings
from dataclasses import dataclass

import torch
from transformers import PrinterCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...config.resolve import PretrainConfig
from ...objectives import objective_named
from ...training.callbacks.interrupts import SaveOnSignal
from ...training.distributed import broadcast, max_over_ranks
from ...training.fast_path import FastPathLog
from ..build.dataset import named_tokenizer, placeholder_tokenizer
from ..build.model import build_model, model_config_for
from ..build.trainer import PretrainingSetup
from ..run.train import is_out_of_memory

_CPU_PROBE_BATCH, _WARMUP_STEPS, _MIN_TIMED_STEPS, _TIMED_EVAL_EXAMPLES = 16, 2, 3, 64


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.monotonic()


def _probe(config: PretrainConfig, args: TrainingArguments) -> float:
    objective, options, device = objective_named(config.model.objective), config.trainer, args.device
    tokenizer = named_tokenizer(config) or placeholder_tokenizer(objective.sentinels)
    model_config = model_config_for(config, tokenizer)
    model_config.vocab_size = config.model.vocab_size or model_config.vocab_size
    model = build_model(config, model_config, tokenizer, None).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True)  # its state takes memory too
    batch_size = options.per_device_train_batch_size
    if device.type == "cpu":
        batch_size = min(batch_size, _CPU_PROBE_BATCH)
    token = next(i for i in range(len(tokenizer)) if i not in tokenizer.all_special_ids)
    with warnings.catch_warnings(action="ignore"):  # they would be about the placeholder
        collator = objective.collator(tokenizer, {**vars(config.masking), "final_mlm_probability": None}, seed=0)
    batch, times = collator([[token] * config.max_seq_length] * batch_size).to(device), []
    for _ in range(_WARMUP_STEPS + 2):
        with torch.autocast(
            device.type, torch.float16 if options.fp16 else torch.bfloat16, options.bf16 or options.fp16
        ):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        times.append(_now(device))
    return 2 * batch_size * config.max_seq_length * args.world_size / (times[-1] - times[-3])


def estimate_tokens_per_second(config: PretrainConfig, args: TrainingArguments) -> float:
    """Over all processes, from a few steps on made-up sequences. It is 0 if a batch does not fit in memory."""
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


class _Stopwatch(TrainerCallback):
    def __init__(self, seconds: float) -> None:
        self.seconds, self.times = seconds, list[float]()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.times.append(_now(args.device))
        timed = self.times[_WARMUP_STEPS:]
        control.should_training_stop |= broadcast(
            len(timed) > _MIN_TIMED_STEPS and timed[-1] - timed[0] >= self.seconds
        )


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
        trainer.remove_callback(FastPathLog)
        trainer.pop_callback(SaveOnSignal).enabled = False  # there is nothing to save yet
        trainer.add_callback(stopwatch)
        trainer.train()
        timed, per_example = stopwatch.times[_WARMUP_STEPS:], 0.0
        if sample := setup.data.split("validation", _TIMED_EVAL_EXAMPLES * trainer.args.world_size):
            per_example = trainer.evaluate(sample)["eval_runtime"] / len(sample) + 1e-9
    del trainer
    gc.collect()  # frees the model before the real one is built
    return broadcast(Throughput((timed[-1] - timed[0]) / (len(timed) - 1), per_example))
