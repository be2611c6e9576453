"""Small training runs, in this process or as a script for real processes: `runs.py JOB OUTPUT_DIR`."""

import json
import os
import signal
import sys
from pathlib import Path

import datasets
import torch
from helpers import make_rows, make_tokenizer, real_rows, small_model
from transformers import TrainerCallback, TrainingArguments

from hf_pcgmlm import PCGBertForMaskedLM, PCGElectraForPreTraining, PCGMLMCollator, PCGMLMTrainer
from hf_pcgmlm.training.devices import destroy_process_group
from hf_pcgmlm.training.loader import is_filler

# 27 examples: the last step of an epoch has three, so a second rank gets none.
EXAMPLES = [{"input_ids": ids, "mask_key": i, "note": "unused"} for i, ids in enumerate(make_rows(27))]
DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}


def make_trainer(output_dir, model=None, data="map", masking=None, tok=None, trainer=None, **arguments):
    defaults = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 8, "logging_steps": 1, "save_strategy": "no"}
    args = TrainingArguments(str(output_dir), **{**defaults, "use_cpu": True, "disable_tqdm": True, **arguments})
    dataset = datasets.Dataset.from_list(EXAMPLES)
    if data == "sparse":  # most batches have no label at all
        dataset = [{**e, "special_tokens_mask": [int(i % 9 > 0)] * len(e["input_ids"])} for i, e in enumerate(EXAMPLES)]
    dataset = dataset.to_iterable_dataset(3) if data == "stream" else dataset
    collator = PCGMLMCollator(tok or make_tokenizer(), **{"mlm_probability": 0.3, **(masking or {})})
    return PCGMLMTrainer(model or small_model(), args, collator, dataset, dataset, **trainer or {})


def outcome(trainer, resume=None):
    """The masks that reached the model, the logged losses, the final weights and the evaluation."""
    seen, step = [], trainer.training_step

    def recording(model, batch, *rest):
        if not is_filler(batch):
            seen.extend(zip(real_rows(batch), real_rows(batch, "labels"), strict=True))
        return step(model, batch, *rest)

    trainer.training_step = recording
    trainer.train(resume)
    return {
        "masks": seen,
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "weights": {name: p.detach().clone() for name, p in trainer.model.named_parameters()},
        "metrics": trainer.evaluate(),
    }


def scenario(name, output_dir, **arguments):
    electra = name == "electra"
    model = small_model(PCGElectraForPreTraining if electra else PCGBertForMaskedLM)
    masking = {"final_mlm_probability": 0.1} if name == "schedule" else None
    return make_trainer(output_dir, model, name if name in ("stream", "sparse") else "map", masking, **arguments)


SCENARIOS = ["map", "stream", "sparse", "schedule", "electra"]


def subclass_outcome(output_dir, **arguments):
    """A run with the user's own loss, and a metric that needs logits."""

    def compute_metrics(prediction):
        return {
            "sum": torch.tensor(prediction.predictions[prediction.label_ids != -100]).softmax(-1)[:, 5].sum().item()
        }

    def compute_loss(model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, skip_logits=False)
        loss = outputs.loss * (inputs["labels"] != -100).sum() / num_items_in_batch * trainer.args.world_size
        return (loss, outputs) if return_outputs else loss

    trainer = make_trainer(output_dir, trainer={"compute_metrics": compute_metrics}, **arguments)
    trainer.compute_loss = compute_loss
    return outcome(trainer)


def resumable(output_dir, data="map", kind=PCGBertForMaskedLM, **arguments):
    options = {
        "optim": "adamw_torch",
        "learning_rate": 1e-2,
        "save_strategy": "steps",
        "save_steps": 2,
        "max_steps": 11,
    }
    masking = {"final_mlm_probability": 0.1}
    return make_trainer(output_dir, small_model(kind, **DROPOUT), data, masking, **{**options, **arguments})


class Signal(TrainerCallback):
    def __init__(self, number, step):
        self.number, self.step = number, step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), self.number)


def main(job, output_dir):
    rank = os.environ.get("RANK", "0")
    if job == "ranks":
        results = {
            n: outcome(scenario(n, output_dir, per_device_train_batch_size=4, per_device_eval_batch_size=5))
            for n in SCENARIOS
        }
        options = {"per_device_train_batch_size": 4}
        results["subclass"] = subclass_outcome(output_dir, **options)
        results["whole"] = outcome(resumable(f"{output_dir}/whole", **options))
        stopped = resumable(f"{output_dir}/stopped", **options)
        stopped.add_callback(Signal(signal.SIGTERM, 4))
        try:
            stopped.train()
        except SystemExit as stop:
            results["stopped"] = stop.code, stopped.state.global_step
        results["resumed"] = outcome(resumable(f"{output_dir}/stopped", **options), True)
        torch.save(results, Path(output_dir, f"rank{rank}.pt"))
        destroy_process_group()
    else:
        trainer = resumable(output_dir, **json.loads(job))
        trainer.add_callback(Signal(signal.SIGKILL, 7))
        trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
