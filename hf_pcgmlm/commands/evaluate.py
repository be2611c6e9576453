"""`pcgmlm eval`: a masked LM's loss on fixed masks, alone or beside a baseline's, and a classifier's scores."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Required, TypedDict, cast

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pcgmlm_runtime.description import Kind
from pcgmlm_runtime.files import Source
from pcgmlm_runtime.settings import TRAINED_LENGTH, check_length, max_sequence_length

from ..calls import Data, ModelLike, as_data, open_models, restoring_process_state
from ..data.corpus.packing import Packer, numbered_examples
from ..data.corpus.prepare import CorpusSpec
from ..data.tokenizing.encoder import TextEncoder, tokenizer_warnings, unknown_share
from ..errors import UsageError
from ..finetuning.models import example_logits, outcomes_of
from ..finetuning.predictors import open_predictor, unknown_warnings
from ..masking.recipe import IGNORE
from ..model.checkpoint import Checkpoint
from ..model.speed_up import logits_at
from ..options.base import Values
from ..options.classifiers import ClassifyOptions
from ..options.pretraining import EvalOptions
from ..pcg32 import PCG32, hash_ints
from ..pretraining.config import check_packing
from ..pretraining.inference import load_language_model, padded_logits
from ..readers.documents import Document, ReadCounts
from ..readers.labelled.examples import read_examples
from ..readers.labelled.labels import normalize_labels
from ..readers.labelled.layout import Hints
from ..readers.sources import file_parts
from ..tasks import task_named
from ..tasks.base import headline_interval
from ..tasks.scores import ScoresByLabel
from ..training.evaluation import evaluate_batches
from ..training.loader import BatchSampler, Collate, make_loader
from ..training.objectives import Batch, saved_objective, token_scores
from ..utils.paths import Paths

Scores = Iterator[tuple[float, ...]]  # for each sequence: its summed loss under each model, and then their divisor


class LossDifference(TypedDict):
    unit: str
    model: float
    baseline: float
    difference: float  # the model's loss less the baseline's
    low: float  # the ends of the difference's 95% confidence interval
    high: float


class _Word(NamedTuple):
    text: str
    ids: list[list[int]]  # under each tokenizer


def _sequence_losses(logits: torch.Tensor, labels: torch.Tensor, counts: Sequence[int]) -> list[float]:
    losses = token_scores(logits, labels.to(logits.device))[0] if len(labels) else torch.zeros(0)
    return [float(part.sum()) for part in losses.split(list(counts))]


@torch.no_grad()
def on_same_tokens(models: Sequence[PreTrainedModel], batches: Iterable[Batch], mask_id: int) -> Scores:
    for batch in batches:
        inputs = {name: value.to(models[0].device) for name, value in batch.items()}
        labels = inputs.pop("labels")
        masked = (labels != IGNORE) & (inputs["input_ids"] == mask_id)
        counts = masked.sum(1).tolist()
        losses = [_sequence_losses(logits_at(model, inputs, masked), labels[masked], counts) for model in models]
        yield from zip(*losses, counts, strict=True)


def _word_sequences(documents: Iterable[Document], encoders: list[TextEncoder], length: int) -> Iterator[list[_Word]]:
    """Runs of words that fit the sequence length under both tokenizers. A longer word is split to fit."""
    room = length - max(len(encoder.prefix + encoder.suffix) for encoder in encoders)
    longest = max(1, room // 4)  # a character is at most four tokens
    sequence, used = list[_Word](), np.zeros(len(encoders), int)
    for document in documents:
        if not isinstance(document, str):
            raise UsageError("the data holds token ids, which two tokenizers do not share; give text")
        words = [f" {w}"[at : at + longest] for w in document.split() for at in range(0, len(w) + 1, longest)]
        for word, *ids in zip(words, *(encoder.encode(list(words)) for encoder in encoders), strict=True):
            if (used := used + list(map(len, ids))).max() > room and sequence:
                yield sequence
                sequence, used = [], np.array(list(map(len, ids)))
            sequence.append(_Word(word, ids))
    if sequence:
        yield sequence


@torch.no_grad()
def on_same_words(
    loaded: Sequence[tuple[PreTrainedModel, PreTrainedTokenizerBase]],
    documents: Iterable[Document],
    length: int,
    mask_rate: float,
    seed: int,
    batch_size: int,
) -> Scores:
    """For models with different tokenizers. All tokens of a selected word are masked, and its characters counted."""
    encoders, rng = [TextEncoder(tokenizer) for _, tokenizer in loaded], PCG32(hash_ints(seed))
    sequences = _word_sequences(documents, encoders, length)
    while words := list(islice(sequences, batch_size)):
        batch = [[(word, rng.uniform() < mask_rate) for word in sequence] for sequence in words]
        losses = []
        for side, ((model, tokenizer), encoder) in enumerate(zip(loaded, encoders, strict=True)):
            inputs, positions, labels = [], [], []
            for sequence in batch:
                tokens = [(i, selected) for word, selected in sequence for i in word.ids[side]]
                tokens = [*((i, False) for i in encoder.prefix), *tokens, *((i, False) for i in encoder.suffix)]
                ids, masked = (np.array(column) for column in zip(*tokens, strict=True))
                inputs.append(np.where(masked, tokenizer.mask_token_id, ids))
                positions.append(masked)
                labels.append(ids[masked])
            logits = padded_logits(model, inputs, positions, tokenizer.pad_token_id)
            losses.append(_sequence_losses(logits, torch.from_numpy(np.concatenate(labels)), list(map(len, labels))))
        characters = [sum(len(word.text) for word, selected in sequence if selected) for sequence in batch]
        yield from zip(*losses, (count * math.log(2) for count in characters), strict=True)


def difference(scores: Iterable[tuple[float, ...]], unit: str) -> LossDifference:
    """Compare the two models' losses. The sequences are the samples of the confidence interval."""
    table = np.array(list(scores))
    loss, baseline_loss, total = map(float, table.sum(0))
    if not total:
        raise UsageError("no token was masked, so there is nothing to compare; give more text")
    gap, count = (loss - baseline_loss) / total, len(table)
    squares = np.square(table[:, 0] - table[:, 1] - gap * table[:, 2]).sum()
    margin = 1.96 * math.sqrt(squares * count / (count - 1)) / total if count > 1 else math.inf
    low, high = gap - margin, gap + margin
    return LossDifference(
        unit=unit, model=loss / total, baseline=baseline_loss / total, difference=gap, low=low, high=high
    )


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
    comparison: LossDifference  # with `baseline`


@restoring_process_state()
def evaluate_mlm(model: ModelLike, files: Paths | Data, **options: Any) -> MLMEvaluation:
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
    sources = open_models([model, *filter(None, [options.pop("baseline", None)])], options)
    settings = EvalOptions.of(options)
    if settings.final_mlm_probability is not None:
        raise UsageError("evaluation uses one mask rate; give mlm_probability, not final_mlm_probability")
    parts, counts = file_parts(as_data(files), settings.read), ReadCounts()
    loaded = [(load_language_model(source, to_fill_masks=len(sources) > 1), source.tokenizer) for source in sources]
    models, tokenizers = zip(*loaded, strict=True)
    objective, tokenizer = saved_objective(models[0].config), tokenizers[0]
    limit = min(512, *(max_sequence_length(each.config) for each in models))
    length = settings.max_seq_length or getattr(models[0].config, TRAINED_LENGTH, limit)
    for each in models:
        check_length(each.config, length)
        check_packing(each.config, settings)
    collator = objective.collator(tokenizer, settings.masking, settings.fit_documents)
    corpus = CorpusSpec(settings.read, length, settings.line_by_line, fit_documents=settings.fit_documents)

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


class ClassifierReport(TypedDict):
    by_label: ScoresByLabel
    intervals: dict[str, list[float]]
    validation_examples: int
    documents: int
    rows: int  # the number of sequences
    row_length: int  # the maximum sequence length
    skipped: dict[str, int]
    warnings: list[str]


@restoring_process_state()
def evaluate_classifier(model: ModelLike, files: Paths | Data, **options: object) -> ClassifierReport:
    """Run `pcgmlm eval` on a classifier or a tagger.

    Args:
        model: a classifier's directory, its name on the Hub, a model object or the result of `finetune`.
        files: labelled files, folders, globs, `save_to_disk` directories, or data in memory.
        **options: the command's flags, such as `label_column`, `batch_size` or `truncate`.

    Returns:
        Each of the task's metrics under `eval_` and its name, each label's scores, and what was read and skipped.

    Examples:
        >>> evaluate_classifier("finetuned", "test.conll")["eval_entity_f1"]
        0.84
    """
    (source,), data = open_models([model], options), as_data(files)
    settings = ClassifyOptions.of(options)
    source.description.require(Kind.CLASSIFIER, Kind.TAGGER, wanted="a classifier")
    predictor = open_predictor(source, **settings.predictor_options())
    task, names, counts = task_named(predictor.settings.task), predictor.settings.labels, ReadCounts()
    task, hints = task.for_model(predictor.model.config), Hints.of_model(predictor.settings, predictor.splitter)
    examples = read_examples(file_parts(data, settings.read, labelled=True), settings.columns, counts, hints)
    normalize_labels([examples], hints, settings.merge_labels, counts)
    task.prepare_for_model(examples, names)
    names = task.with_unknown_labels(examples, names, counts)
    outcomes = outcomes_of(task, examples, example_logits(predictor, examples, counts.skipped), names, counts.skipped)
    warnings = unknown_warnings(counts.skipped) + counts.warnings() + task.learning_warnings(outcomes, names)
    metrics = task.metrics(outcomes)
    report: ClassifierReport = {
        "by_label": task.by_label(outcomes, names),
        "intervals": {f"eval_{task.headline_metric}": headline_interval(task, outcomes)},
        "validation_examples": len(examples),
        "documents": len(examples),
        "rows": len(np.unique(outcomes[:, 0])),
        "row_length": predictor.max_seq_length,
        "skipped": dict(+counts.skipped),
        "warnings": warnings,
    }
    return cast(ClassifierReport, {f"eval_{name}": value for name, value in metrics.items()} | report)


def evaluate_saved_model(model: Source, files: Paths, **options: Any) -> Values:
    """Run `pcgmlm eval`, for whichever kind of model this is."""
    checkpoint = Checkpoint.open(model)
    if checkpoint.description.kind in (Kind.PRETRAINED, Kind.EMBEDDER, Kind.SPARSE):
        return evaluate_mlm(checkpoint, files, **options)
    return evaluate_classifier(checkpoint, files, **options)
