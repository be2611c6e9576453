"""A run's data, plan and outcome in a few lines, for the terminal and the card."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..utils.display import describe, number

_LEAST_GAIN = 0.5  # nats below the unigram baseline


def fact_lines(facts: Mapping[str, object], warnings: Iterable[str] = ()) -> list[str]:
    return [*(f"{name:<16} {number(value)}" for name, value in facts.items()), *(f"warning: {w}" for w in warnings)]


def corpus_facts(summary: Mapping[str, Any], sequence_length: int | None = None) -> dict[str, object]:
    """The facts of a `CorpusSummary`, by their names in a report."""
    return {
        "documents": f"{summary['documents']:,}, from {', '.join(map(repr, summary['text_columns']))}",
        "skipped": describe(summary["skipped"]),
        "tokens": f"{summary['train_tokens']:,} for training, {summary['validation_tokens']:,} for validation",
        "sequences": f"{summary['train_rows']:,} for training, {summary['validation_rows']:,} for validation",
        **({"sequence length": sequence_length} if sequence_length else {}),
        "unknown tokens": f"{summary['unknown_share']:.2%}, with a vocabulary of {summary['vocab_size']:,}",
        "characters lost": f"{summary['lost_share']:.2%}",
        "fingerprint": summary["fingerprint"],
        **({"measured on": "the beginning of the stream"} if summary["head_of_stream_only"] else {}),
    }


def corpus_lines(summary: Mapping[str, Any]) -> list[str]:
    return fact_lines(corpus_facts(summary), summary["warnings"])


def labelled_facts(summary: Mapping[str, Any]) -> dict[str, object]:
    facts = {**summary, "labels": ", ".join(summary["labels"]), "skipped": describe(summary["skipped"])}
    facts["columns"] = ", ".join(f"{name!r} as the {role}" for role, name in summary["columns"].items())
    facts["unknown_share"] = f"{summary['unknown_share']:.2%}"
    return {name.replace("_", " "): value for name, value in facts.items() if name != "warnings"}


def source_facts(sources: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    return {
        f"source {place}": f"{each['name']}: about {each['tokens']:,} tokens"
        + ("" if each["epochs"] is None else f", {each['epochs']:.2f} epochs")
        for place, each in enumerate(sources, 1)
    }


def before_and_after(by_file: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: f"loss {each['before']['loss']:.3f} before, {each['after']['loss']:.3f} after"
        for name, each in by_file.items()
    }


def plan_lines(outline: Mapping[str, Any], command: str | None = None) -> list[str]:
    steps = outline["steps"] and f"{outline['steps']:,}, over about {outline['tokens_to_read']:,} tokens"
    facts = {
        "device": f"{outline['device']}, in {outline['precision']}",
        "parameters": outline["parameters"],
        "batch size": outline["rows_a_step"],
        "steps": steps or "not known for a stream; give --max_steps",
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
    remedies = ["more steps or more text", f"a lower learning rate than {options['learning_rate']:.3g}"]
    if options.get("init") == "normal":
        remedies.insert(0, "a BERT or ModernBERT with --init neighbours")
    where = f"only {gain:.2f} nats below" if gain > 0 else f"{-gain:.2f} nats above"
    return [
        f"The model has hardly used context: its loss on masked tokens is {where} the unigram baseline. "
        f"Try {', or '.join(remedies)}."
    ]
