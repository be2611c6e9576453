"""Loss, perplexity and accuracy of a saved model on a corpus: what `pcgmlm eval` runs."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from tqdm.auto import tqdm

from ...config.options import EVAL_OPTIONS, build, check_known
from ...data.collators.base import TrainingPosition, at_position
from ...data.collators.seeding import EVAL_EPOCH
from ...data.corpus.packing import numbered_examples
from ...data.corpus.prepare import CorpusSpec, tokenizer_warnings, unknown_share
from ...data.reading.documents import ReadCounts
from ...data.reading.sources import file_parts
from ...errors import UsageError
from ...model.io.loading import max_sequence_length
from ...objectives import saved_objective
from ...objectives.base import Objective
from ...utils.paths import Paths, Source
from ..build.pretrained import TRAINED_LENGTH, check_length, check_packing, length_warnings, load_pretrained
from .baseline import difference, on_same_tokens, on_same_words
from .fill import eval_mode


def fixed_batches(collator: Any, rows: Iterable[Any], seed: int, size: int, device: Any) -> Iterator[dict[str, Any]]:
    """With the masks that `PCGMLMTrainer` evaluates on."""
    collate, waiting = at_position(collator, TrainingPosition(seed, EVAL_EPOCH)), iter(rows)
    with tqdm(desc="Evaluating", unit=" rows", delay=1, leave=False, disable=None) as bar:
        while batch := list(islice(waiting, size)):
            yield dict(collate(batch).to(device))
            bar.update(len(batch))


def measured(
    model: Any, objective: Objective, batches: Iterable[dict[str, Any]], mask_id: int | None
) -> dict[str, float]:
    sums = objective.sums(model.config)
    with eval_mode(model):
        for batch in batches:
            objective.score(model, batch, mask_id, sums)
    return sums.report()


def evaluate_mlm(model: Source, files: Paths, **options: Any) -> dict[str, Any]:
    """Run `pcgmlm eval` on a pretrained model; each flag is a keyword."""
    check_known(options, *EVAL_OPTIONS)
    settings, rows, read, masking = (build(options, kind) for kind in EVAL_OPTIONS)
    if masking.final_mlm_probability is not None:
        raise UsageError("evaluation masks at one rate; give mlm_probability, not final_mlm_probability")
    parts, tally = file_parts(files, read), ReadCounts()
    pairs = [load_pretrained(source, bool(settings.baseline)) for source in (model, settings.baseline) if source]
    (network, tokenizer), networks = pairs[0], [each for each, _ in pairs]
    objective, limit = saved_objective(network.config), min(max_sequence_length(each.config) for each in networks)
    length = rows.max_seq_length or getattr(network.config, TRAINED_LENGTH, min(limit, 512))
    for each in networks:
        check_length(each.config, length)
        check_packing(each.config, rows)
    collator = objective.collator(tokenizer, vars(masking), rows.fit_documents)
    cutting = CorpusSpec(read, length, rows.line_by_line, fit_documents=rows.fit_documents)

    def batches(packer: Any, counted: ReadCounts) -> Iterator[dict[str, Any]]:
        examples = numbered_examples(packer, cutting.passages(parts, counted))
        return fixed_batches(collator, examples, settings.seed, settings.batch_size, network.device)

    packer = cutting.packer(tokenizer)
    report = measured(network, objective, batches(packer, tally), tokenizer.mask_token_id)
    if not report["tokens"]:
        raise UsageError("no token was picked, so there is nothing to measure; give more text, or pass --exact_count")
    tally.skipped["without any token"] = packer.without_tokens
    unknown = unknown_share(packer.counts, tokenizer)
    result = {
        **{f"eval_{name}": value for name, value in report.items()},
        "documents": tally.documents,
        "rows": packer.rows,
        "row_length": length,
        "skipped": dict(+tally.skipped),
        "unknown_share": unknown,
        "warnings": tokenizer_warnings(unknown) + length_warnings(network, length),
    }
    if settings.baseline and pairs[1][1].get_vocab() == tokenizer.get_vocab():
        scored = on_same_tokens(networks, batches(cutting.packer(tokenizer), ReadCounts()), tokenizer.mask_token_id)
        result["comparison"] = difference(scored, "nats a blank")
    elif settings.baseline:
        how = length, collator.mlm_probability, settings.seed, settings.batch_size
        result["comparison"] = difference(on_same_words(pairs, cutting.passages(parts), *how), "bits a character")
    return result
