"""A run's data, plan and outcome in a few lines, for the terminal and the card."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..utils.display import aligned, describe, duration, number, printable

BASELINE = "TF-IDF with logistic regression"
_LEAST_GAIN = 0.5  # nats below the unigram baseline
_SHOWN_WORDS, _SHOWN_CHARACTERS = 40, 200  # of an example
_SHOWN_LABELS = 100
_NO_FACTS = ("example", "warnings", "plan", "options")
_METRIC_NAMES = {
    "tokens": "tokens predicted",
    "top5_accuracy": "top-5 accuracy",
    "blank_loss": "loss on masked tokens (nats)",
    "unigram_loss": "unigram baseline: loss of token frequencies alone (nats)",
    "mlm_loss": "generator loss",
    "pearson": "Pearson correlation",
    "spearman": "Spearman correlation",
    "mse": "mean squared error",
}
_MASKING_NAMES = {
    "mlm_probability": "mask rate",
    "final_mlm_probability": "mask rate at the last step",
    "eval_mlm_probability": "mask rate in evaluation",
    "mask_replace_prob": "share replaced by the mask token",
    "random_replace_prob": "share replaced at random",
    "random_from": "tokens used for random replacement",
    "whole_word_mask": "whole-word masking",
    "span_mask": "span masking",
    "static": "static masks",
    "seed": "masking seed",
    "vocab_size": "vocabulary size",
}


def metric_name(key: str) -> str:
    """A metric's name for a reader. The key of a validation metric starts with `eval_`, and its name has no prefix."""
    split, _, metric = key.partition("_")
    name = _METRIC_NAMES.get(metric) or re.sub(
        r"\b(f1|auc)\b", lambda match: match[0].upper(), metric.replace("_", " ")
    )
    return name if split == "eval" else f"{name} on the {split} set"


def score_text(value: object, examples: int | None) -> str:
    """Write a score with no more decimals than this many examples can bear."""
    if not (examples and isinstance(value, float) and (0.01 <= abs(value) < 100 or value == 0)):
        return number(value)
    return f"{value:.{min(4, max(2, len(str(examples))))}f}"


def described_metrics(metrics: Mapping[str, object], result: Mapping[str, Any]) -> dict[str, str]:
    """Write out a result's metrics with their intervals. A tagger's metrics over words get `word` in their keys."""
    described = {}
    for key, value in with_test_set_first(metrics).items():
        split, _, name = key.partition("_")
        examples = (
            result.get("validation_examples" if split == "eval" else "test_examples") if "intervals" in result else None
        )
        text = score_text(value, examples)
        if interval := result.get("intervals", {}).get(key):
            low, high = (score_text(bound, examples) for bound in interval)
            text += f" (95% interval: {low} to {high}, on {examples:,} examples)"
        is_over_words = name in ("accuracy", "macro_f1") and f"{split}_entity_f1" in metrics
        described[f"{split}_word_{name}" if is_over_words else key] = text
    return described


def baseline_facts(result: Mapping[str, Any]) -> dict[str, str]:
    """Write out the scores of the baseline that was fitted to the same examples, if there is one."""
    counts = result.get("scored_examples") or {
        "eval": result.get("validation_examples"),
        "test": result.get("test_examples"),
    }
    scores = ", ".join(
        f"{metric_name(key)} {score_text(value, counts[key.partition('_')[0]])}"
        for key, value in with_test_set_first(result.get("baseline", {})).items()
    )
    return {f"{BASELINE}, on the same examples": scores} if scores else {}


def with_test_set_first(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Put the test set's metrics before the validation set's, which may have chosen the model."""
    return dict(sorted(metrics.items(), key=lambda item: not item[0].startswith("test_")))


def label_cells(result: Mapping[str, Any]) -> dict[str, list[str]]:
    """Write out each label's precision, recall, F1 and support."""
    return {
        name: [score_text(x, result["validation_examples"]) for x in row.values()]
        for name, row in result["by_label"].items()
    }


def chosen_step(result: Mapping[str, Any]) -> str:
    """Say which step of a fine-tuning run gave the saved model."""
    steps, planned = result["trained_steps"], result["plan"]["steps"]
    if not result["chosen_by"]:
        return f"the last step, {steps:,}"
    stop = f"; the run stopped early, at step {steps:,}" if steps < planned else ""
    return (
        f"step {result['chosen_step']:,} of {planned:,}, the best by {metric_name('eval_' + result['chosen_by'])}{stop}"
    )


def masking_facts(settings: Mapping[str, object]) -> dict[str, str]:
    """The collator's settings that are in use, by their names in a report."""
    return {
        _MASKING_NAMES.get(name, name.replace("_", " ")): "yes" if value is True else str(value)
        for name, value in settings.items()
        if value is not None and value is not False and name not in ("mlm", "special_ids", "mask_token_id")
    }


def validation_name(key: str) -> str:
    """The name of an entry of `by_file`, which is a file's name unless it stands for all validation data."""
    return "the validation set" if key == "held out" else key


def fact_lines(facts: Mapping[str, object], warnings: Iterable[str] = ()) -> list[str]:
    return [*(f"{name:<16} {number(value)}" for name, value in facts.items()), *(f"warning: {w}" for w in warnings)]


def evaluated_part(summary: Mapping[str, Any]) -> str:
    """What the metrics of a pretraining run cover, which `max_eval_samples` may have cut."""
    if "evaluated_sequences" not in summary:
        return "the validation set"
    return f"the first {summary['evaluated_sequences']:,} of {summary['validation_rows']:,} validation sequences"


def _prepared_part(summary: Mapping[str, Any]) -> str:
    if "stream_tokens" not in summary:
        return "the beginning of the stream"
    return f"a sample of about {100 * summary['train_tokens'] / summary['stream_tokens']:.2g}% of the stream"


def share_of_stream(streamed: Mapping[str, Any]) -> str:
    if (share := streamed["share"]) is None:
        return "an unknown share of the text"
    return "all of the text" if share > 0.995 else f"about {100 * share:.2g}% of the text"


def corpus_facts(summary: Mapping[str, Any], sequence_length: int | None = None) -> dict[str, object]:
    """The facts of a `CorpusSummary`, by their names in a report."""
    return {
        "documents": f"{summary['documents']:,}, from {', '.join(map(repr, summary['text_columns']))}",
        "skipped": describe(summary["skipped"]),
        "tokens": f"{summary['train_tokens']:,} for training, {summary['validation_tokens']:,} for validation",
        "sequences": f"{summary['train_rows']:,} for training, {summary['validation_rows']:,} for validation",
        **({"evaluated on": evaluated_part(summary)} if "evaluated_sequences" in summary else {}),
        **({"sequence length": sequence_length} if sequence_length else {}),
        "unknown tokens": f"{summary['unknown_share']:.2%}, with a vocabulary of {summary['vocab_size']:,}",
        "characters lost": f"{summary['lost_share']:.2%}",
        "fingerprint": summary["fingerprint"],
        **({"measured on": _prepared_part(summary)} if summary["head_of_stream_only"] else {}),
        **({"trained on": share_of_stream(summary["streamed"])} if "streamed" in summary else {}),
    }


def reshaping_facts(reshaping: Mapping[str, Any] | None) -> dict[str, str]:
    """How a pretrained model's vocabulary and depth were changed."""
    if not reshaping:
        return {}
    names = {"parameters": "parameters", "layers": "layers", "vocab_size": "vocabulary"}
    facts = {name: "{:,} before, {:,} now".format(*reshaping[key]) for key, name in names.items()}
    if "split_differently" in reshaping:
        facts["tokenization"] = f"{reshaping['split_differently']:.2%} of the corpus's tokens are now split differently"
    return facts


def corpus_lines(summary: Mapping[str, Any]) -> list[str]:
    facts = corpus_facts(summary) | reshaping_facts(summary.get("reshaped"))
    if words := summary.get("added_words"):
        facts["new words"] = (
            f"{words['added']:,} added, {words['known']:,} already known; skipped {describe(words['skipped'])}"
        )
    return fact_lines(facts, summary["warnings"])


def _first_of(items: Sequence[str]) -> str:
    return ", ".join(items[:_SHOWN_LABELS]) + (
        f", and {len(items) - _SHOWN_LABELS:,} more" if len(items) > _SHOWN_LABELS else ""
    )


def labelled_facts(summary: Mapping[str, Any]) -> dict[str, object]:
    """The facts of labelled data that a card may show: nothing of its texts."""
    facts = {name: value for name, value in summary.items() if name not in _NO_FACTS}
    if not facts.get("test_examples"):
        facts.pop("test_examples", None)
    facts |= {"labels": _first_of(summary["labels"]), "skipped": describe(summary["skipped"])}
    facts["columns"] = ", ".join(f"{name!r} as the {role}" for role, name in summary["columns"].items())
    facts["unknown_share"] = f"{summary['unknown_share']:.2%}"
    if counts := summary.get("label_counts"):
        facts["label_counts"] = _first_of([f"{name}: {count:,}" for name, count in counts.items()])
    if values := summary.get("label_range"):
        facts["label_range"] = "{min:g} to {max:g}, with a mean of {mean:.3g}".format(**values)
    return {name.replace("_rows", "_sequences").replace("_", " "): value for name, value in facts.items()}


def labelled_lines(summary: Mapping[str, Any]) -> list[str]:
    """What `finetune` understood of its data, with one example as it was read."""
    example = summary["example"]
    if isinstance(example["text"], list):
        pairs = [f"{word}/{tag}" for word, tag in zip(example["text"], example["label"], strict=True)]
        shown = " ".join(pairs[:_SHOWN_WORDS]) + (" ..." if len(pairs) > _SHOWN_WORDS else "")
    else:
        texts = [example[key] for key in ("text", "pair") if key in example]
        shown = " and ".join(
            repr(text[:_SHOWN_CHARACTERS]) + ("..." if len(text) > _SHOWN_CHARACTERS else "") for text in texts
        )
        shown += f" -> {example['label']!r}"
    return fact_lines({**labelled_facts(summary), "example": f"{shown} ({example['where']})"}, summary["warnings"])


def source_facts(sources: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    return {
        f"source {place}": f"{each['name']}: about {each['tokens']:,} tokens"
        + ("" if each["epochs"] is None else f", {each['epochs']:.2f} epochs")
        for place, each in enumerate(sources, 1)
    }


def before_and_after(by_file: Mapping[str, Any]) -> dict[str, str]:
    return {
        validation_name(name): f"loss {each['before']['loss']:.3f} before, {each['after']['loss']:.3f} after"
        for name, each in by_file.items()
    }


def plan_lines(outline: Mapping[str, Any], command: str | None = None, shows_steps: bool = True) -> list[str]:
    """A run that will correct its number of steps does not show it."""
    steps = outline["steps"] and f"{outline['steps']:,}, over about {outline['tokens_to_read']:,} tokens"
    facts = {
        "device": f"{outline['device']}, in {outline['precision']}",
        "parameters": outline["parameters"],
        "batch size": outline["rows_a_step"],
        **({"steps": steps or "not known for a stream; give --max_steps"} if shows_steps else {}),
        "optimizer": f"{outline['optimizer']}, learning rate {outline['learning_rate']:.3g}",
        **source_facts(outline.get("sources", ())),
        **({"command": command} if command else {}),
    }
    return fact_lines(facts)


def learning_warnings(metrics: Mapping[str, Any], options: Mapping[str, Any]) -> list[str]:
    """Warn if the model predicts masked tokens hardly better than token frequencies do."""
    if "eval_unigram_loss" not in metrics:
        return []
    gain = metrics["eval_unigram_loss"] - metrics["eval_blank_loss"]
    if gain >= _LEAST_GAIN:
        return []
    longer = "a longer --budget" if options.get("budget") else "more steps or more text"
    remedies = [longer, f"a lower learning rate than {options['learning_rate']:.3g}"]
    if options.get("init") == "normal":
        remedies.insert(0, "a BERT or ModernBERT with --init neighbours")
    where = f"only {gain:.2f} nats below" if gain > 0 else f"{-gain:.2f} nats above"
    return [
        f"The model has hardly used context: its loss on masked tokens is {where} the unigram baseline. "
        f"Try {', or '.join(remedies)}."
    ]


_LEFT_OUT = ("precision", "recall", "mse")


def _with_interval(model: Mapping[str, Any], key: str, examples: int) -> str:
    text = score_text(model["scores"][key], examples)
    if interval := model["intervals"].get(key):
        low, high = (score_text(bound, examples) for bound in interval)
        text += f" ({low} to {high})"
    return text


def _rows(result: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the teacher's and the student's value of each figure."""
    models = result["teacher"], result["student"]
    rows = {name.replace("_", " "): [f"{x[name]:,.0f}" for x in models] for name in ("parameters", "texts_per_second")}
    for key in (key for key in models[0]["scores"] if not key.endswith(_LEFT_OUT)):
        count, given = (result[f"{kind}_examples"][key.partition("_")[0]] for kind in ("scored", "given"))
        sample = f"{count:,} of its {given:,}" if count < given else f"{count:,}"
        rows[f"{metric_name(key)}, on {sample} examples"] = [_with_interval(x, key, count) for x in models]
    return rows


def _agreement(result: Mapping[str, Any]) -> str:
    scores = {name: value for name, value in result["agreement"].items() if not name.endswith(_LEFT_OUT)}
    listed = ", ".join(f"{metric_name('eval_' + name)} {value:.3f}" for name, value in scores.items())
    return f"{listed}, on {result['held_out_texts']:,} texts whose labels the student did not see"


def _learnt_from(result: Mapping[str, Any]) -> str:
    given = f", and {result['train_examples']:,} labelled examples" if result["train_examples"] else ""
    return f"{result['taught_texts']:,} texts, model-labelled by the teacher in {result['teacher_precision']}{given}"


def card_facts(result: Mapping[str, Any]) -> dict[str, str]:
    rows = {name: "{} for the teacher, {} for this model".format(*values) for name, values in _rows(result).items()}
    facts = {"learnt from": _learnt_from(result), "agreement with the teacher": _agreement(result)}
    return facts | rows | baseline_facts(result)


def distillation_lines(result: Mapping[str, Any]) -> Iterator[str]:
    yield f"In {duration(result['seconds'])}, the student learnt from {_learnt_from(result)}"
    if result["taught_texts"] < (result["available_texts"] or 0):
        yield f"A longer --budget would have the teacher label more of the {result['available_texts']:,} texts"
    yield f"Agreement with the teacher: {_agreement(result)}"
    yield from aligned([["", "teacher", "student"], *([name, *values] for name, values in _rows(result).items())])
    if result["student"]["intervals"]:
        yield "The figures in brackets are 95% intervals"
    yield from (f"{name}: {scores}" for name, scores in baseline_facts(result).items())
    yield from (printable(f"warning: {warning}") for warning in result["learning_warnings"])
