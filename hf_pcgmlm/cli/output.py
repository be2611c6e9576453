"""Pieces of output that several commands share."""

import json
import shlex
from collections.abc import Iterator

from ..config.options import Values
from ..reports.summary import described_metrics, label_cells
from ..utils.display import duration, printable


def metric_lines(result: Values, leave_out: tuple[str, ...] = ()) -> Iterator[str]:
    hidden = (*leave_out, "test_examples", "runtime", "per_second", "_time")
    metrics = {
        name: x for name, x in result.items() if name.startswith(("eval_", "test_")) and not name.endswith(hidden)
    }
    for name, text in described_metrics(metrics, result).items():
        yield f"{name.removeprefix('eval_').replace('_', ' '):<24}{text}"
    if result.get("by_label"):
        for name, cells in [("", ["precision", "recall", "f1", "support"]), *label_cells(result).items()]:
            yield f"{printable(name):<24}" + "".join(f"{cell:>10}" for cell in cells)


def option_lines(result: Values) -> Iterator[str]:
    """For `--dry_run`: each option, its value and where that came from."""
    for name, each in result.get("options", {}).items():
        yield printable(f"{each['origin']:<8} --{name} {json.dumps(each['value'], ensure_ascii=False)}")


def closing_lines(result: Values) -> list[str]:
    if "output_dir" not in result:
        return []
    requires_plugin = "; it needs this package to open, unless you pass --save_as stock or run `pcgmlm export`"
    saved = f"Saved the model, its tokenizer and its card in {printable(result['output_dir'])}"
    lines = [saved + requires_plugin * result["needs_us"]]
    if speed := result.get("train_tokens_per_second"):  # 0 if a finished run was resumed
        lines.insert(0, f"Trained for {duration(result['train_runtime'])}, at {speed:,.0f} tokens per second")
    return lines


def next_command(folder: str, pipeline: str) -> str:
    words = {
        "fill-mask": ["fill", folder, "This is a [MASK] of text."],
        "feature-extraction": ["finetune", folder, "--train_file", "LABELLED_FILE"],
        "text-generation": ["eval", folder, "TEXT_FILE"],
    }.get(pipeline, ["predict", folder, "TEXT_FILE"])
    return printable(f"pcgmlm {shlex.join(words)}")
