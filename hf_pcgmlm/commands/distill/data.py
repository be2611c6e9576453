"""The data of a distillation: what the teacher labels, what is learnt beside that, and what both are scored on."""

from ...config.options import seconds_in
from ...config.reading import ReadOptions
from ...config.resolve import DistillConfig
from ...data.corpus.holdout import passage_hash
from ...data.labelled.examples import Example, read_examples
from ...data.labelled.outcome import settle
from ...data.reading.documents import ReadCounts, names_of
from ...data.reading.sources import file_parts, saved_validation_parts
from ...errors import UsageError
from .embedder import Embedder
from .predictor import Predictor
from .text import (
    HeldOut,
    cut_pieces,
    likest_first,
    markers_of,
    read_pairs,
    read_sentences,
    shuffled,
    text_of,
    with_phrases,
)

LEAST_TEXTS = 200
_CHARACTERS_PER_SECOND = 30_000  # of the budget. On a CPU, reading and tokenizing this much takes a tenth of it
_SAMPLED_PIECES = 2000


class DistillationData:
    """The texts of a run.

    Attributes:
        train: the labelled examples to learn.
        scored: the validation set as `eval` and the test set as `test`, where they are given.
        documents: the text to pretrain on.
        pool: the texts for the teacher to label, in the order in which they are taken.
        markers: None if raw text suits the task. Otherwise the pool holds the labelled inputs, to make variants of, and
            these are the words that must stay as they are.
    """

    def __init__(self, config: DistillConfig, teacher: Predictor) -> None:
        self.counts, self.markers, options = ReadCounts(), None, config.distill
        self._read_labelled(config, teacher)
        read = ReadOptions() if self.train or self.scored else config.read  # the flags describe the labelled files
        self.parts, column = (
            file_parts(options.unlabelled_file or (), read),
            options.unlabelled_column or read.text_column,
        )
        held_out = HeldOut([example for examples in self.scored.values() for example in examples])
        is_embedder = isinstance(teacher, Embedder)
        takes_pairs = not is_embedder and bool(
            "pair" in {**teacher.hints.columns, **self.counts.roles} or config.task.text_pair_column
        )
        names = column or config.read.text_column, config.task.text_pair_column
        if takes_pairs and (pairs := read_pairs(self.parts, names, teacher.hints)):
            pieces = [each for each in pairs if not any(text in held_out for text in text_of(each).split("\n"))]
            self.counts.skipped["pairs with a text of the validation or test set"] += len(pairs) - len(pieces)
            documents = [[text_of(each)] for each in pieces]
        else:
            most = _CHARACTERS_PER_SECOND * seconds_in(options.budget)
            documents = read_sentences(self.parts, column, held_out, most, self.counts)
            lengths = [] if teacher.task.is_tagger else [len(text_of(each)) for each in self.train]
            texts, where = cut_pieces(documents, lengths), names_of(self.parts)
            pieces = [Example(where, x, None, "") for x in (with_phrases(texts) if is_embedder else texts)]
        self.pool = shuffled(pieces)
        self.documents = [*map(" ".join, documents), *(x for x in map(text_of, self.train) if x not in held_out)]
        markers = set() if teacher.task.is_tagger else markers_of(self.train, self.pool[:_SAMPLED_PIECES])
        if markers or (takes_pairs and not pairs):
            if not self.train:
                raise UsageError(f"the teacher takes pairs; give {names_of(self.parts)} its columns, or a --train_file")
            self.pool, self.markers = shuffled(self.train), markers
        elif self.train:  # a text that has a label needs none from the teacher
            known = {passage_hash(text_of(each)) for each in self.train}
            self.pool = [x for x in likest_first(self.pool, self.train) if passage_hash(text_of(x)) not in known]
        if len(self.pool) < LEAST_TEXTS:
            where = names_of(self.parts if self.markers is None else self.labelled_parts["train"])
            raise UsageError(f"{where} gives only {len(self.pool):,} distinct texts, and {LEAST_TEXTS} are the least")

    def _read_labelled(self, config: DistillConfig, teacher: Predictor) -> None:
        files = {"train": config.run.train_file, "eval": config.run.validation_file, "test": config.task.test_file}
        parts = {name: file_parts(paths or (), config.read, labelled=True) for name, paths in files.items()}
        parts["eval"] = parts["eval"] or saved_validation_parts(files["train"] or ())
        if parts["train"] and isinstance(teacher, Embedder):
            raise UsageError("an embedder's student learns only its teacher's vectors; drop train_file")
        columns, self.labelled_parts = config.task.columns(config.read), parts
        splits = {name: read_examples(x, columns, self.counts, teacher.hints) for name, x in parts.items() if x}
        if splits:
            settle(list(splits.values()), teacher.hints, config.task.merge_labels, self.counts)
        for examples in splits.values():
            teacher.task.prepare_examples(examples)
            teacher.task.align(examples, teacher.names)
        train, self.scored = splits.pop("train", []), splits
        for example in train:
            if unknown := teacher.task.with_unknown_labels([example], teacher.names, ReadCounts())[
                len(teacher.names) :
            ]:
                raise UsageError(
                    f"{example.where}: the teacher has no label {unknown[0]!r}, only {teacher.names[:100]}"
                )
        scored = {text_of(example).casefold() for examples in splits.values() for example in examples}
        self.train = [example for example in train if text_of(example).casefold() not in scored]
        self.counts.skipped["labelled examples also in the validation or test set"] += len(train) - len(self.train)

    def hold_out(self, count: int) -> list[Example]:
        """Take texts out of the pool, to measure the agreement on. The student does not learn their labels."""
        taken, self.pool = self.pool[:count], self.pool[count:]
        texts = {"".join(text_of(example).split()) for example in taken}
        self.train = [example for example in self.train if "".join(text_of(example).split()) not in texts]
        return taken
