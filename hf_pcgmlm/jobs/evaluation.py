"""Loss, perplexity and accuracy of a saved model on a corpus: what `pcgmlm eval` runs."""

from itertools import islice
from typing import Any

from tqdm.auto import tqdm

from ..data.corpus import Preparation, tokenizer_warnings, unknown_share
from ..data.packing import numbered_rows
from ..data.reading.documents import Tally
from ..data.reading.sources import file_parts
from ..data.seeding import EVAL_EPOCH
from ..model.loading import max_positions
from ..objectives import saved_objective
from ..paths import Paths, Source
from .models import ROW_LENGTH, check_length, check_packing, open_pretrained
from .settings import EVAL_SETTINGS, build, check_known


def evaluate_mlm(model: Source, files: Paths, **options: Any) -> dict[str, Any]:
    """Run `pcgmlm eval`; each flag is a keyword. The masks are those that `PCGMLMTrainer` evaluates on."""
    check_known(options, *EVAL_SETTINGS)
    settings, rows, read, masking = (build(options, kind) for kind in EVAL_SETTINGS)
    if masking.final_mlm_probability is not None:
        raise ValueError("evaluation masks at one rate; give mlm_probability, not final_mlm_probability")
    parts, tally = file_parts(files, read), Tally()
    network, tokenizer = open_pretrained(model, to_fill_blanks=False)
    limit, objective = max_positions(network.config), saved_objective(network.config)
    length = rows.max_seq_length or getattr(network.config, ROW_LENGTH, min(limit or 512, 512))
    check_length(network.config, length)
    check_packing(network.config, rows)
    collator = objective.collator(tokenizer, vars(masking), rows.fit_documents, seed=settings.seed)
    collator.set_epoch(EVAL_EPOCH)
    cutting = Preparation(read, length, rows.line_by_line, fit_documents=rows.fit_documents)
    packer, sums, count = cutting.packer(tokenizer), objective.sums(network.config), 0
    examples = numbered_rows(packer, cutting.passages(parts, tally))
    with tqdm(desc="Evaluating", unit=" rows", delay=1, leave=False, disable=None) as bar:
        while batch := list(islice(examples, settings.batch_size)):
            objective.score(network, dict(collator(batch).to(network.device)), tokenizer.mask_token_id, sums)
            bar.update(len(batch))
            count += len(batch)
    if not sums["tokens"]:
        raise ValueError("no token was picked, so there is nothing to measure; give more text, or pass --exact_count")
    tally.skipped["without any token"] = packer.without_tokens
    report = sums.report()
    unknown = unknown_share(packer.counts, tokenizer)
    return {
        **{f"eval_{name}": value for name, value in report.items()},
        "documents": tally.documents,
        "rows": count,
        "row_length": length,
        "skipped": dict(+tally.skipped),
        "unknown_share": unknown,
        "warnings": tokenizer_warnings(unknown),
    }
