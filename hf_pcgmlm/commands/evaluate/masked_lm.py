"""Loss, perplexity and accuracy of a saved model on a corpus: what `pcgmlm eval` runs."""

from collections.abc import Iterable
from typing import Any, Required, TypedDict, cast

from pcgmlm_runtime.settings import TRAINED_LENGTH, check_length, max_sequence_length

from ...config.options import EVAL_OPTIONS, EvalOptions, MaskingOptions, SequenceOptions, build, check_known
from ...config.reading import ReadOptions
from ...data.corpus.packing import Packer, numbered_examples
from ...data.corpus.prepare import CorpusSpec, tokenizer_warnings, unknown_share
from ...data.reading.documents import ReadCounts
from ...data.reading.sources import file_parts
from ...errors import UsageError
from ...objectives import saved_objective
from ...objectives.base import Batch
from ...training.evaluation import evaluate_batches
from ...training.loader import BatchSampler, Collate, make_loader
from ...utils.paths import Paths
from ..common.objects import Data, Model, as_data, as_models, restoring_process_state
from ..common.pretrained import check_packing, load_pretrained
from .baseline import Comparison, difference, on_same_tokens, on_same_words


class MLMEvaluation(TypedDict, total=False):
    eval_loss: Required[float]
    eval_tokens: Required[int]
    eval_perplexity: Required[float]
    eval_accuracy: Required[float]
    eval_top5_accuracy: Required[float]
    eval_blank_loss: float  # over the positions that show the mask token
    eval_mlm_loss: float  # this and the next three are ELECTRA's
    eval_discriminator_loss: float
    eval_discriminator_accuracy: float
    eval_discriminator_auc: float
    documents: Required[int]
    rows: Required[int]  # the number of sequences
    row_length: Required[int]
    skipped: Required[dict[str, int]]
    unknown_share: Required[float]
    warnings: Required[list[str]]
    comparison: Comparison  # with `baseline`


@restoring_process_state()
def evaluate_mlm(model: Model, files: Paths | Data, **options: Any) -> MLMEvaluation:
    """Measure a pretrained model's loss, perplexity and accuracy on fixed masks, as `pcgmlm eval` does.

    Args:
        model: a folder, a name on the Hub, a model object or an earlier result.
        files: the text, as files, folders, globs or data in memory.
        **options: the command's flags, such as `max_seq_length`, `mlm_probability` or `baseline`.

    Returns:
        The metrics, counts of what was read and skipped, and with `baseline` a `comparison` of the two models.

    Examples:
        >>> loss = evaluate_mlm("ckpt", "validation.txt")["eval_loss"]
    """
    sources = as_models([model, *filter(None, [options.pop("baseline", None)])], options)
    check_known(options, *EVAL_OPTIONS)
    settings = build(options, EvalOptions)
    sequences = build(options, SequenceOptions)
    read = build(options, ReadOptions)
    masking = build(options, MaskingOptions)
    if masking.final_mlm_probability is not None:
        raise UsageError("evaluation uses one mask rate; give mlm_probability, not final_mlm_probability")
    parts, counts = file_parts(as_data(files), read), ReadCounts()
    loaded = [load_pretrained(source, to_fill_masks=len(sources) > 1) for source in sources]
    models, tokenizers = zip(*loaded, strict=True)
    objective, tokenizer = saved_objective(models[0].config), tokenizers[0]
    limit = min(512, *(max_sequence_length(each.config) for each in models))
    length = sequences.max_seq_length or getattr(models[0].config, TRAINED_LENGTH, limit)
    for each in models:
        check_length(each.config, length)
        check_packing(each.config, sequences)
    collator = objective.collator(tokenizer, vars(masking), sequences.fit_documents)
    corpus = CorpusSpec(read, length, sequences.line_by_line, fit_documents=sequences.fit_documents)

    def batches(packer: Packer, counts: ReadCounts) -> Iterable[Batch]:
        examples = numbered_examples(packer, corpus.passages(parts, counts))
        return make_loader(BatchSampler(examples, settings.batch_size, settings.seed), Collate(collator, None))

    packer = corpus.packer(tokenizer)
    sums = objective.sums(models[0].config)
    metrics = evaluate_batches(models[0], objective, batches(packer, counts), tokenizer.mask_token_id, sums).report()
    if not metrics["tokens"]:
        raise UsageError("no token was selected for masking; give more text, or pass --exact_count")
    counts.skipped["without any token"] = packer.without_tokens
    unknown = unknown_share(packer.counts, tokenizer)
    result = {
        **{f"eval_{name}": value for name, value in metrics.items()},
        "documents": counts.documents,
        "rows": packer.rows,
        "row_length": length,
        "skipped": dict(+counts.skipped),
        "unknown_share": unknown,
        "warnings": tokenizer_warnings(unknown),
    }
    if len(sources) > 1 and tokenizers[1].get_vocab() == tokenizer.get_vocab():
        scores = on_same_tokens(models, batches(corpus.packer(tokenizer), ReadCounts()), tokenizer.mask_token_id)
        result["comparison"] = difference(scores, "nats a blank")
    elif len(sources) > 1:
        documents, mask_rate = corpus.passages(parts), collator.mlm_probability
        scores = on_same_words(loaded, documents, length, mask_rate, settings.seed, settings.batch_size)
        result["comparison"] = difference(scores, "bits a character")
    return cast(MLMEvaluation, result)
