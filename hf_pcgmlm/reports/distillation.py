"""A student beside its teacher, for the terminal and the card."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..utils.display import aligned, duration, printable
from .summary import metric_name, score_text

_LEFT_OUT = ("precision", "recall", "mse")


def _rows(result: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the teacher's and the student's value of each figure."""
    models = result["teacher"], result["student"]
    rows = {name.replace("_", " "): [f"{x[name]:,.0f}" for x in models] for name in ("parameters", "texts_per_second")}
    for key in (key for key in models[0]["scores"] if not key.endswith(_LEFT_OUT)):
        count, given = (result[f"{kind}_examples"][key.partition("_")[0]] for kind in ("scored", "given"))
        sample = f"{count:,} of its {given:,}" if count < given else f"{count:,}"
        rows[f"{metric_name(key)}, on {sample} examples"] = [score_text(x["scores"][key], count) for x in models]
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
    return facts | rows


def terminal_lines(result: Mapping[str, Any]) -> Iterator[str]:
    yield f"In {duration(result['seconds'])}, the student learnt from {_learnt_from(result)}"
    if result["taught_texts"] < (result["available_texts"] or 0):
        yield f"A longer --budget would have the teacher label more of the {result['available_texts']:,} texts"
    yield f"Agreement with the teacher: {_agreement(result)}"
    yield from aligned([["", "teacher", "student"], *([name, *values] for name, values in _rows(result).items())])
    yield from (printable(f"warning: {warning}") for warning in result["learning_warnings"])
