"""Pieces of output that several commands share."""

import json
import shlex
from collections.abc import Iterator

from ..config.options import Values
from ..utils.display import duration, number, printable


def metric_lines(result: Values, leave_out: tuple[str, ...] = ()) -> Iterator[str]:
    shown = [name for name in result if name.startswith("eval_") or (name.startswith("test_") and name != "test_file")]
    for name in sorted(shown, key=lambda name: (name[0], "_entity_" not in name)):
        if name not in leave_out and not name.endswith(("runtime", "per_second", "_time")):
            yield f"{name.removeprefix('eval_').replace('_', ' '):<24}{number(result[name])}"
    if table := result.get("by_label"):
        yield f"{'':<24}{'precision':>10}{'recall':>10}{'f1':>10}{'support':>10}"
        yield from (
            f"{printable(name):<24}" + "".join(f"{number(x):>10}" for x in row.values()) for name, row in table.items()
        )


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
    if (speed := result.get("train_tokens_per_second")) is not None:
        lines.insert(0, f"Trained for {duration(result['train_runtime'])}, at {speed:,.0f} tokens per second")
    return lines


def next_command(folder: str, pipeline: str) -> str:
    words = {
        "fill-mask": ["fill", folder, "This is a [MASK] of text."],
        "feature-extraction": ["finetune", folder, "--train_file", "LABELLED_FILE"],
        "text-generation": ["eval", folder, "TEXT_FILE"],
    }.get(pipeline, ["predict", folder, "TEXT_FILE"])
    return printable(f"pcgmlm {shlex.join(words)}")
