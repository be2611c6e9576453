from collections.abc import Iterator
from typing import Any

from transformers import TrainingArguments

from ..data.corpus import summary_lines
from ..data.reading.documents import describe
from ..display import printable
from ..training.pretrain import pretrain
from ..training.settings import PRETRAIN_SETTINGS
from .flags import Parser
from .output import metric_lines, saved_lines


def configure(parser: Parser) -> None:
    parser.add_settings_file()
    parser.add_settings(*PRETRAIN_SETTINGS, TrainingArguments)


def run(options: dict[str, Any]) -> dict[str, Any]:
    return pretrain(**options)


def lines(result: dict[str, Any]) -> Iterator[str]:
    if "output_dir" not in result and "eval_loss" not in result:
        yield from map(printable, summary_lines(result))
    if streamed := result.get("streamed"):
        yield f"Streamed {streamed['documents']:,} documents, and skipped {describe(streamed['skipped'])}"
    if "eval_loss" in result:
        yield "On held-out text:"
        yield from (f"  {line}" for line in metric_lines(result, ("eval_blank_loss", "eval_unigram_loss")))
    if "eval_unigram_loss" in result:
        ours, baseline = result["eval_blank_loss"], result["eval_unigram_loss"]
        verdict = f"{abs(baseline - ours):.2f} {'better' if ours < baseline else 'worse'}"
        yield f"Loss on blanks: {ours:.2f} nats; unigram baseline: {baseline:.2f} ({verdict})"
    for blank in result.get("blanks", []):
        yield printable(f"  {blank['text']}")
        yield printable(f"      guessed {' | '.join(blank['guesses'])}; it was {blank['answer']}")
    yield from saved_lines(result)
