"""Tests that need a simulated accelerator. `test_simulated_devices.py` runs them, once for each device."""

import gc
import json
import logging
import math
import os
import shlex
from functools import partial
from pathlib import Path

import pytest
import simulated_flash
import torch
import transformers
from helpers import assert_close, make_rows, modern_config, scramble, small_model
from safetensors.torch import load_file
from simulated_tensors import HOST_READS, device_of
from torch.overrides import TorchFunctionMode

import hf_pcgmlm as pcg
from benchmarks.gpu import parity, speed
from benchmarks.gpu.models import SMALL as SMALL_MODEL
from benchmarks.gpu.models import build, half_type
from hf_pcgmlm.model.checkpoint import Checkpoint
from hf_pcgmlm.model.ops import attention as varlen
from hf_pcgmlm.pretraining import sizing
from hf_pcgmlm.pretraining.inference import load_language_model
from hf_pcgmlm.training.budget import Throughput
from hf_pcgmlm.training.optimizers import muon_for

NAME = os.environ["SIMULATED_DEVICE"]
DEVICE = torch.device("mps" if NAME == "mps" else "cuda", 0)
HALF = {"a100": ["--bf16"], "two": ["--bf16"], "t4": ["--fp16"], "mps": []}[NAME]
SMALL = ["--per_device_train_batch_size", 4, "--max_eval_samples", 4, "--eval_strategy", "no", "--init", "normal"]


def on(*names):
    return pytest.mark.skipif(NAME not in names, reason=f"for {', '.join(names)}")


def compute_bound(config):
    return config.per_device_train_batch_size / 100


@pytest.fixture
def budget_flags(cli, corpus, monkeypatch):
    """What `--budget` chooses on a device whose step takes `seconds(config)`, for a text of that many characters."""

    def choose(*flags, budget="10m", seconds=compute_bound, characters=1e4):
        def tokens_per_second(config, *_):
            return config.per_device_train_batch_size * config.max_seq_length / seconds(config)

        monkeypatch.setattr("time.monotonic", lambda: 0.0)
        monkeypatch.setattr(sizing, "measure_throughput", lambda *_: Throughput(1.0, 1e-9))
        monkeypatch.setattr(sizing, "estimate_tokens_per_second", tokens_per_second)
        monkeypatch.setattr(sizing, "count_characters", lambda *_: characters)
        words = shlex.split(
            cli.json("train", "--train_file", corpus, "--budget", budget, "--dry_run", *flags)["command"]
        )
        return {name.removeprefix("--"): value for name, value in zip(words[2::2], words[3::2], strict=True)}

    return choose


@on("a100", "mps")
def test_the_simulator_refuses_what_the_device_would():
    x = torch.ones(2, device=DEVICE)
    assert (x + 1).device == DEVICE and not x.is_cpu
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    HOST_READS.clear()
    x.sum().item()
    assert HOST_READS.total() == 1


@on("a100", "t4", "mps")
def test_a_model_trains_resumes_to_the_same_bits_and_is_used(cli, quick, corpus):
    recipe = ["--model_type", "modernbert", "--optim", "muon", "--dropout", 0.1, "--save_steps", 2]
    assert cli.json(*quick, *SMALL, *HALF, *recipe)["plan"]["device"] == f"1 x {DEVICE.type}"
    cli.text("train", "--resume_from_checkpoint", "ckpt/checkpoint-2", "--output_dir", "resumed")
    assert_close(load_file("resumed/model.safetensors"), load_file("ckpt/model.safetensors"), 0)
    assert load_language_model(Checkpoint.open("ckpt")).device == DEVICE
    Path("few.txt").write_text(corpus.read_text()[:500])
    assert math.isfinite(cli.json("eval", "ckpt", "few.txt")["eval_loss"])
    assert len(cli.json("fill", "ckpt", "w7 [MASK] w9")["masks"][0]) == 5
    assert cli.text("score", "ckpt", "w7 w8 w9")


@on("a100", "mps")
@pytest.mark.parametrize("flags", ["--objective electra", "--packing documents --gradient_checkpointing"])
def test_the_other_recipes_train(cli, quick, flags):
    assert math.isfinite(cli.json(*quick, *SMALL, *HALF, *flags.split())["eval_loss"])


def test_a_classifier_is_tuned_on_one_device_and_used(cli, model_dir, monkeypatch):
    monkeypatch.setattr(torch.nn.DataParallel, "__init__", lambda *_, **__: pytest.fail("DataParallel was used"))
    rows = [{"text": f"w{5 + i} w{6 + i % 2}", "label": "ab"[i % 2]} for i in range(20)]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--train_file", "a.jsonl", "--max_steps", 2, "--output_dir", "tuned"]
    tuned = cli.json("finetune", model_dir, *flags, *HALF)
    assert (tuned["plan"]["device"], tuned["plan"]["rows_a_step"]) == (f"1 x {DEVICE.type}", 32)
    predicted = [each["label"] for each in cli.json("predict", "tuned", "a.jsonl")["predictions"]]
    accuracy = sum(label == row["label"] for label, row in zip(predicted, rows, strict=True)) / len(rows)
    assert cli.json("eval", "tuned", "a.jsonl")["eval_accuracy"] == pytest.approx(accuracy)


def test_a_student_learns_on_the_device(cli, tok):
    scramble(small_model(pcg.PCGBertForTokenClassification, num_labels=5)).save_pretrained("teacher")
    tok.save_pretrained("teacher")
    texts = [f"w{5 + i % 50} w{5 + i // 50} w7" for i in range(250)]
    result = pcg.distill("teacher", unlabelled_dataset=texts, student="teacher", max_steps=1, learning_rate=1e-9)
    assert result["plan"]["device"] == f"1 x {DEVICE.type}" and result["agreement"]["accuracy"] > 0.9


@on("two")
def test_without_a_launcher_one_card_trains_and_the_run_says_so(cli, quick):
    assert cli.json(*quick, *SMALL)["plan"]["rows_a_step"] == 4 and "one of 2 GPUs" in cli.err


@on("a100")
def test_the_host_reads_nothing_between_logging_steps(tok, tmp_path):
    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1:
                HOST_READS.clear()
            self.reads = dict(HOST_READS)

    arguments = transformers.TrainingArguments(tmp_path, max_steps=4, bf16=True, save_strategy="no", report_to="none")
    model, watch = pcg.PCGModernBertForMaskedLM(modern_config(hidden_size=32, num_attention_heads=2)), Watch()
    dataset = [{"input_ids": ids} for ids in make_rows(40, shortest=17)]
    pcg.PCGMLMTrainer(model, arguments, train_dataset=dataset, processing_class=tok, callbacks=[watch]).train()
    assert watch.reads == {}


@on("a100")
def test_loading_weights_asks_the_hub_for_no_kernel(tok, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda *_, **__: asked.append(1), raising=False)
    config = transformers.RobertaConfig(vocab_size=len(tok), hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    transformers.RobertaForMaskedLM(config).save_pretrained(tmp_path)
    tok.save_pretrained(tmp_path)
    assert load_language_model(Checkpoint.open(tmp_path)).device == DEVICE and not asked


@on("a100")
def test_a_kernel_that_is_wrong_only_on_long_sequences_is_dropped_for_those(tok, monkeypatch, caplog):
    def wrong_above_128(q, k, v, bounds_q, bounds_k, longest, *rest, **options):
        return varlen.varlen_attn(
            q * (1 if longest <= 128 else 0.5), k, v, bounds_q, bounds_k, longest, *rest, **options
        )

    monkeypatch.setitem(varlen.KERNELS, ("cuda", torch.bfloat16), wrong_above_128)
    monkeypatch.setattr(varlen, "_warned", [])
    varlen._passes.cache_clear()
    model = pcg.PCGModernBertForMaskedLM(modern_config(hidden_size=32, num_attention_heads=2)).to(DEVICE)
    for length, is_used in ((96, True), (160, False)):
        batch = pcg.PCGMLMCollator(tok, seed=0)([[7] * length]).to(DEVICE)
        with torch.autocast("cuda", torch.bfloat16), caplog.at_level(logging.WARNING):
            model(**batch)
        assert (length in simulated_flash.LENGTHS) == is_used and ("is not used" in caplog.text) != is_used
    varlen._passes.cache_clear()


@on("a100", "t4", "mps")
def test_muon_multiplies_in_a_native_type(tmp_path):
    class Products(TorchFunctionMode):
        dtypes = set()

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("matmul", "__matmul__", "baddbmm"):
                self.dtypes.add(args[0].dtype)
            return function(*args, **kwargs or {})

    model = small_model().to(DEVICE)
    matrix = model.bert.encoder.layer[0].output.dense.weight
    matrix.grad = torch.ones_like(matrix)
    with Products():
        muon_for(model, transformers.TrainingArguments(tmp_path)).step()
    assert Products.dtypes == {torch.bfloat16 if NAME == "a100" else torch.float32}


@on("a100", "t4", "mps")
def test_a_budget_takes_the_native_number_types(budget_flags):
    native = {"a100": {"bf16", "tf32"}, "t4": {"fp16"}, "mps": set()}[NAME]
    assert budget_flags().keys() & {"bf16", "fp16", "tf32"} == native
    if NAME == "t4":
        assert "fp16" not in budget_flags("--bf16") and "fp16" not in budget_flags("--objective", "t5")


@on("two")
def test_a_budget_times_a_larger_preset_though_the_smaller_one_falls_short_of_its_threshold(budget_flags):
    """A step takes 0.15 s whatever it holds: 16 million tokens for the second preset, and 32 for the third."""
    assert budget_flags(seconds=lambda config: 0.15, characters=1.6e7)["size"] == "mini"


@on("two")
def test_a_budget_grows_the_batch_while_that_is_nearly_free_and_there_is_text_for_it(budget_flags):
    def seconds(config):
        return max(0.01, config.per_device_train_batch_size / 25_600)

    def batch_size(*flags, characters=math.inf):
        chosen = budget_flags("--size", "tiny", *flags, seconds=seconds, characters=characters)
        return int(chosen["per_device_train_batch_size"])

    assert batch_size() == 256
    assert batch_size(characters=1e7) == 64  # eight epochs of 2.5 million tokens make 2,441 steps
    assert batch_size("--per_device_train_batch_size", 8) == 8


@on("two", "t4")
def test_a_long_budget_compiles_where_the_card_can(budget_flags, monkeypatch):
    for name in ("find_spec", "which"):
        monkeypatch.setattr(sizing, name, lambda _: True)
    assert ("torch_compile" in budget_flags(budget="2h", characters=math.inf)) == (NAME == "two")
    if NAME == "two":
        assert "torch_compile" not in budget_flags(budget="2m", characters=math.inf)
        assert "torch_compile" not in budget_flags(budget="2h")  # so little text is used up in minutes


@on("mps")
def test_running_out_of_memory_halves_the_batch_or_is_explained(cli, quick, monkeypatch):
    predict = pcg.PCGModernBertForMaskedLM._predict

    def within_five_sequences(model, inputs, *rest):
        if model.training and inputs.shape[0] > 5:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB, max allowed: 18.1 GB)")
        return predict(model, inputs, *rest)

    monkeypatch.setattr(pcg.PCGModernBertForMaskedLM, "_predict", within_five_sequences)
    assert "the mps ran out of memory" in cli.error(*quick, "--model_type", "modernbert", "--init", "normal")
    command = cli.json(*quick, "--budget", "1m", "--dry_run")["command"]
    assert "--per_device_train_batch_size 4 " in command and "--gradient_accumulation_steps 32" in command


@on("two")
def test_the_batch_probe_leaves_room_for_the_buckets_of_ddp(cli, quick, monkeypatch):
    class Measured(Exception):
        pass

    def measure(model, *_):
        gc.collect()
        on_device = (x for x in gc.get_objects() if issubclass(type(x), torch.Tensor) and device_of(x))
        raise Measured(sum(x.numel() for x in on_device) / model.num_parameters())

    def copies_of_the_weights(processes):
        monkeypatch.setattr(transformers.TrainingArguments, "world_size", processes)
        try:
            cli.text(*quick, "--budget", "1m", "--dry_run")
        except Measured as measured:
            return measured.args[0]

    monkeypatch.setattr(pcg.PCGModernBertForMaskedLM, "_predict", measure)
    assert copies_of_the_weights(2) - copies_of_the_weights(1) > 1


@on("t4")
def test_make_gpu_needs_no_bfloat16_and_no_flash_attention(tmp_path, monkeypatch):
    assert half_type(DEVICE) == torch.float16
    assert "uses SDPA" in parity.attention_kernel(DEVICE, tmp_path)
    assert "ModernBERT float16" in parity.losses_and_gradients(DEVICE, tmp_path)
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    monkeypatch.setattr(speed, "build", partial(build, **SMALL_MODEL))
    monkeypatch.setattr(speed, "_seconds", lambda work, device: work() or 1.0)
    monkeypatch.setattr(speed, "peak_flops", lambda device: 1e12)
    report = speed._measure(speed.Case("ModernBERT", 16, False, 32), speed.OURS, tmp_path / "lock", DEVICE, tmp_path)
    assert report.startswith(f"eager: {4 * 32} tokens per second")  # those of the four batches
