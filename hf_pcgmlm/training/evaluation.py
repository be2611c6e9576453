"""Loss, perplexity and accuracy of a saved model on a corpus: what `pcgmlm eval` runs."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

from tqdm.auto import tqdm

from ..data.corpus import tokenizer_warnings, unknown_share
from ..data.packing import Packer, numbered_rows, passages
from ..data.reading.documents import Tally, read_documents
from ..data.reading.options import ReadOptions, option
from ..data.reading.sources import Paths, file_parts
from ..data.seeding import EVAL_EPOCH
from ..model.loading import Source, max_positions
from .metrics import Sums
from .models import ROW_LENGTH, open_masked_lm, saved_objective
from .scoring import score_batch
from .settings import MaskingSettings, RowSettings, build, check_at_least, check_known


@dataclass(frozen=True)
class EvalSettings:
    seed: int = option(42, "Of the masks.")
    batch_size: int = option(16, "Rows at a time; the result does not depend on it.")

    def __post_init__(self) -> None:
        check_at_least(self, batch_size=1)


EVAL_SETTINGS = (EvalSettings, RowSettings, ReadOptions, MaskingSettings)


def evaluate_mlm(model: Source, files: Paths, **options: Any) -> dict[str, Any]:
    """Run `pcgmlm eval`; each flag is a keyword. The masks are those that `PCGMLMTrainer` evaluates on."""
    check_known(options, *EVAL_SETTINGS)
    settings, rows, read, masking = (build(options, kind) for kind in EVAL_SETTINGS)
    if masking.final_mlm_probability is not None:
        raise ValueError("evaluation masks at one rate; give mlm_probability, not final_mlm_probability")
    parts, tally = file_parts(files, read), Tally()
    network, tokenizer = open_masked_lm(model, objective=None)
    limit = max_positions(network.config)
    length = rows.max_seq_length or getattr(network.config, ROW_LENGTH, min(limit or 512, 512))
    if limit and length > limit:
        raise ValueError(f"max_seq_length is {length}, but the model has only {limit} positions")
    collator = masking.collator(tokenizer, saved_objective(network.config), seed=settings.seed)
    collator.set_epoch(EVAL_EPOCH)
    packer, sums = Packer(tokenizer, length, rows.line_by_line), Sums()
    examples = numbered_rows(packer, passages(read_documents(parts, read.text_column, tally)))
    with tqdm(desc="Evaluating", unit=" rows", delay=1, leave=False) as bar:
        while batch := list(islice(examples, settings.batch_size)):
            score_batch(network, dict(collator(batch).to(network.device)), tokenizer.mask_token_id, sums)
            bar.update(len(batch))
    if not sums["tokens"]:
        raise ValueError("no token was picked, so there is nothing to measure; give more text, or pass --exact_count")
    tally.skipped["without any token"] = packer.without_tokens
    report = sums.report(getattr(network.config, "discriminator_weight", 0.0))
    unknown = unknown_share(packer.counts, tokenizer)
    return {
        **{f"eval_{name}": value for name, value in report.items()},
        "documents": tally.documents,
        "rows": int(sums["rows"]),
        "skipped": dict(+tally.skipped),
        "unknown_share": unknown,
        "warnings": tokenizer_warnings(unknown),
    }
