"""Each command's result as lines for the terminal."""

import json
import shlex
from collections.abc import Iterator

from ..options.base import Values
from ..options.defaults import FEW_EXAMPLES
from ..reports.comparison import Comparison, terminal_lines
from ..reports.mask_page import SHARE_NAMES, percent
from ..reports.summary import (
    baseline_facts,
    before_and_after,
    chosen_step,
    corpus_lines,
    described_metrics,
    distillation_lines,
    evaluated_part,
    fact_lines,
    label_cells,
    labelled_lines,
    plan_lines,
    share_of_stream,
)
from ..utils.display import aligned, describe, duration, json_text, printable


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
    if "options" in result:
        yield "\nThe options, each after where its value comes from:"
    for name, each in result.get("options", {}).items():
        yield printable(f"{each['origin']:<8} --{name} {json.dumps(each['value'], ensure_ascii=False)}")


def closing_lines(result: Values) -> list[str]:
    if "output_dir" not in result:
        return []
    requires_plugin = "; it needs this package to open, unless you pass --save_as stock or run `pcgmlm export`"
    saved = f"Saved the model, its tokenizer and its card in {printable(result['output_dir'])}"
    lines = [saved + requires_plugin if result["needs_us"] else saved]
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


def train(result: Values) -> Iterator[str]:
    if "output_dir" not in result and "eval_loss" not in result:
        yield from map(printable, [*corpus_lines(result), *plan_lines(result["plan"], result.get("command"))])
        yield from option_lines(result)
    if streamed := result.get("streamed"):
        yield f"Streamed {streamed['documents']:,} documents, and skipped {describe(streamed['skipped'])}"
        yield f"The model was trained on {share_of_stream(streamed)}"
    if "eval_loss" in result:
        yield f"On {evaluated_part(result)}:"
        yield from (f"  {line}" for line in metric_lines(result, ("eval_blank_loss", "eval_unigram_loss")))
    if "eval_unigram_loss" in result:
        ours, baseline = result["eval_blank_loss"], result["eval_unigram_loss"]
        verdict = f"{abs(baseline - ours):.2f} {'better' if ours < baseline else 'worse'}"
        yield f"Loss on [MASK] tokens: {ours:.2f} nats; unigram baseline: {baseline:.2f} ({verdict})"
    yield from (printable(f"{name}: {text}") for name, text in before_and_after(result.get("by_file", {})).items())
    for sample in result.get("blanks", []):
        yield printable(f"  {sample['text']}")
        yield printable(f"      predicted {' | '.join(sample['guesses'])}; it was {sample['answer']}")
    yield from (f"warning: {warning}" for warning in result.get("learning_warnings", []))
    yield from closing_lines(result)


def prepare(result: Values) -> Iterator[str]:
    yield from map(printable, corpus_lines(result))
    yield printable(f"Train on it with: pcgmlm train --train_file {shlex.quote(result['output_dir'])}")


def fill(result: Values) -> Iterator[str]:
    for place, candidates in enumerate(result["masks"], 1):
        yield f"mask {place}"
        yield from (f"  {c['probability']:6.1%}  {printable(c['token'])}" for c in candidates)


def tokenizer(result: Values) -> Iterator[str]:
    facts = {
        "documents": f"{result['documents']:,}; skipped {describe(result['skipped'])}",
        "vocabulary": result["vocab_size"],
        "tokens per word": f"{result['tokens_a_word']:.2f}, of {result['characters_a_token']:.2f} characters each",
        "characters lost": f"{result['lost_share']:.2%}",
        "sample": result["sample"]["text"],
        "its tokens": " ".join(result["sample"]["tokens"]),
        **({"saved in": result["output_dir"]} if "output_dir" in result else {}),
    }
    yield from map(printable, fact_lines(facts, result["warnings"]))


_COLOURS = {"mask": "1;34", "random": "1;31", "itself": "1;32", "special": "2"}


def mask(result: Values) -> Iterator[str]:
    def paint(text: str, fate: str) -> str:
        return f"\033[{_COLOURS[fate]}m{text}\033[0m" if result["color"] and fate in _COLOURS else text

    for row in result["rows"]:
        cells = (c["token"] if c["fate"] in ("plain", "special") else f"{{{c['shown']} > {c['token']}}}" for c in row)
        yield " ".join(paint(printable(text), cell["fate"]) for text, cell in zip(cells, row, strict=True))
        yield ""
    listed = f"{len(result['rows']):,} of {result['row_count']:,} sequences listed"
    yield f"A selected token is written {{shown > label}}. {listed}; skipped {describe(result['skipped'])}."
    yield f"{'':<22}{'measured':>9}{'expected':>10}"
    for what, share in result["shares"].items():
        figures = (
            f"{percent(share['measured']):>9}{percent(share['expected']):>10}   {share['count']:,} of {share['of']:,}"
        )
        yield paint(f"{SHARE_NAMES[what]:<22}", what) + figures


_UNITS = {"nats a blank": "nats per token", "bits a character": "bits per character"}


def evaluate(result: Values) -> Iterator[str]:
    yield from metric_lines(result)
    rows = f"{result['rows']:,} sequences of up to {result['row_length']:,} tokens"
    yield f"From {result['documents']:,} documents in {rows}; skipped {describe(result['skipped'])}"
    if found := result.get("comparison"):
        ours, theirs, unit = found["model"], found["baseline"], found["unit"]
        yield f"On the same masked positions: {ours:.3f} {_UNITS[unit]}, against the baseline's {theirs:.3f}"
        yield "The difference is {difference:+.3f}; with 95% confidence, {low:+.3f} to {high:+.3f}".format(**found)
    yield from (f"warning: {warning}" for warning in result["warnings"])


def score(result: Values) -> list[str]:
    if "pairs" in result:
        rows = [*result["groups"].items(), (f"all; skipped {describe(result['skipped'])}", result)]
        return [f"{row['accuracy']:6.1%} of {row['pairs']:>6,}  {printable(name)}" for name, row in rows]
    return [f"{item['score']:.6f}\t{printable(item['text'])}" for item in result["scores"]]


def finetune(result: Values) -> list[str]:
    if "options" in result:  # a dry run
        facts = [*labelled_lines(result), *plan_lines(result["plan"])]
        return [*map(printable, facts), *option_lines(result)]
    warnings = [printable(f"warning: {warning}") for warning in result.get("learning_warnings", [])]
    chosen = [f"The saved model is from {chosen_step(result)}"] if "chosen_step" in result else []
    if 0 < result["validation_examples"] < FEW_EXAMPLES and not result["test_examples"]:
        chosen.append("So few examples give only a rough score; a larger --validation_file gives a better one")
    elif not (result["validation_examples"] or result["test_examples"]):
        chosen.append("All examples were used for training, so there is no score; give a --test_file to get one")
    baseline = [f"{name}: {scores}" for name, scores in baseline_facts(result).items()]
    return [*metric_lines(result), *baseline, *warnings, *chosen, *closing_lines(result)]


def distill(result: Values) -> list[str]:
    return [*distillation_lines(result), *closing_lines(result)]


def compare(result: Comparison) -> Iterator[str]:
    return terminal_lines(result)


def predict(result: Values) -> Iterator[str]:
    return (json_text(prediction, indent=None) for prediction in result["predictions"])


def predict_json(result: Values) -> Iterator[str]:
    """One JSON object, written as the predictions come. Nothing is written before the first is known."""
    opening, previous = ['{"predictions": ['], None
    for line in predict(result):
        yield from opening if previous is None else [f"  {previous},"]
        previous = line
    yield from opening if previous is None else [f"  {previous}"]
    yield "]}"


def _export_checks(result: Values) -> Iterator[str]:
    table = [["runtime", "largest difference from pytorch", "size", f"latency for {result['timed_length']} tokens"]]
    for each in result["runtimes"]:
        difference = "" if each["name"] == "pytorch" else f"{each['max_difference']:.1e}"
        table.append([each["name"], difference, f"{each['size_bytes'] / 1e6:,.2f} MB", f"{each['latency_ms']:,.2f} ms"])
    yield from aligned(table)
    lengths = result["checked_lengths"]
    yield f"Checked {result['output']} against PyTorch on {lengths[0]} to {lengths[-1]} tokens, padded and not"
    if found := result.get("int8"):
        kept = f"{len(found['float32_layers'])} of {found['layers']} linear layers stay float32"
        yield f"On {found['texts']} texts, int8 is {found['disagreement']:.2%} from PyTorch's answers; {kept}"


def export(result: Values) -> Iterator[str]:
    package = result.get("package")
    form = "for the kernels" if package else "that needs only transformers"
    if "runtimes" in result:
        yield from _export_checks(result)
        form = f"as {result['runtimes'][-1]['name']}"
    if package:
        form = "as a wheel"
    yield f"Wrote a {result['architecture']} {form} to {printable(result.get('wheel', result['directory']))}"
    if package:
        yield f"Install it with pip, and then: import {package}; {package}.load().predict(text)"
