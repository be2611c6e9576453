import time
from collections.abc import Iterator

from ...config.options import PRETRAIN_OPTIONS, Values
from ...reports.summary import before_and_after, corpus_lines, evaluated_part, plan_lines, share_of_stream
from ...utils.display import describe, printable
from ..output import closing_lines, metric_lines, option_lines
from ..parser import Options, Parser

_FLAGS = {
    "train_file": "Files, folders or globs of text, CSV, JSON or Parquet. By default, built-in English.",
    "budget": None,
    "validation_file": "The validation set. By default, 5% of the training text.",
    "text_column": None,
    "output_dir": "Where the model, its tokenizer and its card go. By default ckpt.",
    "model_name_or_path": None,
    "size": None,
    "objective": None,
    "tokenizer_type": None,
    "vocab_size": "The size of a new vocabulary, by default 4,000 at the size tiny. It trims a pretrained model's own.",
    "max_seq_length": None,
    "max_steps": "By default 3 epochs, or for a new model on a small text about 2,000 steps.",
    "per_device_train_batch_size": "Sequences per step. By default 32, or 8 for a pretrained model.",
    "learning_rate": "By default it follows size, or a pretrained model's width.",
    "mlm_probability": None,
    "whole_word_mask": None,
    "seed": "Decides the weights, the masks and the order of the data. By default 42.",
    "resume_from_checkpoint": "true continues the run in output_dir, and needs no other flag.",
    "dry_run": None,
}
_EXAMPLES = (
    "--train_file corpus.txt --budget 10m",
    "--train_file domain.jsonl --model_name_or_path google-bert/bert-base-uncased",
    "--output_dir ckpt --resume_from_checkpoint true",
)


def configure(parser: Parser) -> None:
    parser.set_defaults(started=time.monotonic())  # the slow imports count against a budget
    parser.add_options_file()
    parser.add_options(*PRETRAIN_OPTIONS)
    parser.add_trainer_flags()
    parser.shorten_help(_FLAGS, _EXAMPLES)


def run(options: Options) -> Values:
    from ...commands.pretrain.command import run_pretraining

    started = options.pop("started")
    return run_pretraining(options, started)


def lines(result: Values) -> Iterator[str]:
    if "output_dir" not in result and "eval_loss" not in result:
        yield from option_lines(result)
        yield from map(printable, [*corpus_lines(result), *plan_lines(result["plan"], result.get("command"))])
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
