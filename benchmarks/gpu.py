"""`make gpu`: checks the accelerator's route against stock, then measures it. Offline, on built-in text.

With `--device cpu` the same code runs on small models, by the accelerator's layouts.
"""

import argparse
import gc
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":16:8")  # deterministic products need it before CUDA starts

import torch
import transformers
from safetensors.torch import load_file

import hf_pcgmlm as pcg
from hf_pcgmlm.data.corpus.builtin import BuiltinPart
from hf_pcgmlm.data.reading.documents import ReadCounts, read_documents
from hf_pcgmlm.data.tokenizing.wordpiece import train_wordpiece
from hf_pcgmlm.model.ops import kernels
from hf_pcgmlm.model.packed import inputs
from hf_pcgmlm.objectives.mlm import OBJECTIVE
from hf_pcgmlm.training.loader import Collate, Prefetcher

SMALL = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 192}
BATCHES, SECONDS = 4, 420  # compiling stops being tried once that much time has gone
START = time.monotonic()


class Bench:
    def __init__(self, device: torch.device) -> None:
        self.device, self.full_size = device, device.type != "cpu"
        texts: Any = list(read_documents([BuiltinPart()], None, ReadCounts()))
        self.tok = train_wordpiece(texts, 2000, True)
        self.ids = [i for row in self.tok(texts, add_special_tokens=False)["input_ids"] for i in row] * 3

    def pair(self, kind: str, **shape: Any) -> tuple[Any, Any]:
        """Ours and stock's, on the same weights, without dropout."""
        torch.manual_seed(0)
        if kind == "BERT":
            shape |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
            ours = pcg.PCGBertForMaskedLM(pcg.PCGBertConfig(**shape))
            stock = transformers.BertForMaskedLM(transformers.BertConfig(**shape))
        else:
            shape |= {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
            ours = pcg.PCGModernBertForMaskedLM(transformers.ModernBertConfig(**shape))
            stock = transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(**shape))
        stock.load_state_dict(ours.state_dict())
        return ours.to(self.device), stock.to(self.device)

    def batches(self, ours: Any, rows: int, length: int, ragged: bool) -> list[tuple[Any, Any]]:
        """Each on the device, with what a loader works out for it. Ragged rows are a fifth to all of the length."""
        collate = Collate(pcg.PCGMLMCollator(self.tok, seed=0), None, OBJECTIVE.host_work(ours, self.device))
        sizes = torch.randint(length // 5 if ragged else length, length + 1, (BATCHES, rows))
        sizes[:, 0] = length
        made = [collate([self.ids[at * length :][:size] for at, size in enumerate(row)]) for row in sizes.tolist()]
        ahead = Prefetcher()
        return [(batch, ahead.arguments(batch)) for batch in ahead.send(made, self.device)]

    def low(self, enabled: bool = True) -> Any:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled)

    def checks(self) -> Iterator[tuple[str, float, float]]:
        """Each check's name, its gap, and the largest gap that passes."""
        for kind in ("BERT", "ModernBERT"):
            for low in (False, True):
                ours, stock = self.pair(kind, **SMALL, vocab_size=2000)
                batch, more = self.batches(ours, 8, 200, ragged=True)[0]
                with self.low(low):
                    losses = [ours(**batch, **more).loss]
                losses.append(stock(**batch).loss)
                sum(losses).backward()
                found, expected = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (ours, stock))
                name = f"{kind} in {'bfloat16' if low else 'float32'}"
                yield f"{name}: loss", abs(losses[0].item() - losses[1].item()), 2e-2 if low else 1e-4
                yield f"{name}: gradients", float((found - expected).norm() / expected.norm()), 3e-2 if low else 1e-4
        for where, dtype in kernels.KERNELS:
            for window in (None, 3) if where == self.device.type else ():
                yield f"kernel in {dtype}, window {window}", kernels.kernel_gap(self.device, dtype, 64, window), 0.1
        for kind, optim in (("bert", "adamw_torch_fused"), ("modernbert", "muon")):
            yield f"{kind} with {optim}: a resume", self.resume_gap(model_type=kind, optim=optim), 0

    def resume_gap(self, **settings: Any) -> float:
        settings |= {"max_steps": 6, "save_steps": 3, "dropout": 0.1, "full_determinism": True, "do_eval": False}
        place = {"use_cpu": not self.full_size, "log_level": "error"}
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            pcg.pretrain(**settings, **place, bf16=self.full_size, output_dir=f"{folder}/a")
            pcg.pretrain(**place, resume_from_checkpoint=f"{folder}/a/checkpoint-3", output_dir=f"{folder}/b")
            whole, resumed = (load_file(f"{folder}/{name}/model.safetensors") for name in "ab")
        torch.use_deterministic_algorithms(False)
        return max(float((whole[name] - resumed[name]).abs().max()) for name in whole)

    def seconds(self, work: Any, items: list[Any]) -> float:
        """For one pass over the items, after one that warms up."""
        for _ in range(2):
            start = time.perf_counter()
            for item in items:
                work(item)
            if self.full_size:
                torch.accelerator.synchronize()
        return time.perf_counter() - start

    def matmul_rate(self) -> float:
        size, dtype = (8192, torch.bfloat16) if self.full_size else (512, torch.float32)
        x = torch.randn(size, size, device=self.device, dtype=dtype)
        return 20 * 2 * size**3 / self.seconds(x.matmul, [x] * 20)

    def speed(self, model: Any, batches: list[Any], compiled: bool) -> tuple[float, str]:
        """Real tokens a second, over forward, backward, clipping and fused AdamW; and the peak memory."""
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        forward = torch.compile(model, backend="inductor" if self.full_size else "eager") if compiled else model

        def step(batch: Any) -> None:
            with self.low(self.full_size):
                loss = forward(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        if self.full_size:
            torch.accelerator.reset_peak_memory_stats()
        tokens = sum(int(batch["attention_mask"].sum()) for batch in batches)
        rate = tokens / self.seconds(step, batches)
        return rate, f"{torch.accelerator.max_memory_allocated() / 2**30:.1f}" if self.full_size else "-"

    def table(self) -> Iterator[list[str]]:
        yield ["model", "rows", "runs as", "tokens a second", "over stock's", "peak GiB", "share of the matmul rate"]
        peak, tokens = self.matmul_rate(), 16384 if self.full_size else 256
        cases = [(kind, length) for length in (128, 512) for kind in ("BERT", "ModernBERT")] + [("ModernBERT", 8192)]
        stocks: dict[Any, float] = {}
        for compiled in (False, True):
            for kind, length in cases if self.full_size else cases[:2]:
                ours, stock = self.pair(kind, **({} if self.full_size else {**SMALL, "vocab_size": 2000}))
                table = ours.get_input_embeddings().weight.numel()
                work = 6 * (ours.num_parameters() - 0.85 * table)  # for a token, attention aside
                for ragged in (False, True):
                    made = self.batches(ours, tokens // length, length, ragged)
                    for name, model in {"stock": stock, "ours": ours}.items():
                        cells = [kind, f"{length:,}{', ragged' * ragged}", name + ", compiled" * compiled]
                        if compiled and time.monotonic() - START > SECONDS - 60:
                            yield [*cells, "no time left", "", "", ""]
                            continue
                        try:
                            given = [{**batch, **(more if model is ours else {})} for batch, more in made]
                            rate, memory = self.speed(model, given, compiled)
                        except torch.OutOfMemoryError:
                            yield [*cells, "does not fit", "", "", ""]
                            continue
                        key = kind, length, ragged, compiled
                        ratio = rate / stocks.setdefault(key, rate if model is stock else float("nan"))
                        yield [*cells, f"{rate:,.0f}", f"{ratio:.2f}", memory, f"{rate * work / peak:.0%}"]
                del ours, stock, model
                torch.compiler.reset()
                gc.collect()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = torch.device(parser.parse_args().device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; `make gpu DEVICE=cpu` runs small without one")
    inputs.ROUNDED_ON.add(device.type)
    bench, failed = Bench(device), False
    for name, gap, limit in bench.checks():
        failed |= not gap <= limit
        print(f"{'ok    ' if gap <= limit else 'FAILED'} {name}: off by {gap:.1e}, of {limit:g} allowed", flush=True)
    for number, cells in enumerate(bench.table()):
        print(f"| {' | '.join(cells)} |" + ("\n" + "|---" * len(cells) + "|") * (number == 0), flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
