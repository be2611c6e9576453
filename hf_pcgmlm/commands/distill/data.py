"""The data of a distillation: what the teacher labels, what is learnt beside that, and what both are scored on."""

from dataclasses import replace
from itertools import chain

from ...config.reading import ReadOptions
from ...config.resolve import DistillConfig
from ...data.labelled.examples import Example, read_examples
from ...data.labelled.outcome import settle
from ...data.reading.documents import ReadCounts, names_of
from ...data.reading.sources import Part, file_parts, saved_validation_parts
from ...errors import UsageError
from . import text
from .labeller import Labeller
from .markers import markers_of
from .text import HeldOut, text_of

LEAST_TEXTS = 200
_CHARACTERS_PER_SECOND = 30_000  # of the budget: the most that is read
_SAMPLED_PIECES = 2000
_SPLITS = {"train": "train_file", "eval": "validation_file", "test": "test_file"}
Files = dict[str, list[Part]]  # by the option that names them


def _unlabelled_options(config: DistillConfig) -> ReadOptions:
    """Return how to read the unlabelled text. Beside labelled files, the flags for a table's layout describe those."""
    has_labels = config.run.train_file or config.run.validation_file or config.task.test_file
    encoding = config.distill.unlabelled_encoding or config.read.encoding
    return replace(ReadOptions() if has_labels else config.read, encoding=encoding)


def find_files(config: DistillConfig) -> Files:
    files = {"unlabelled_file": file_parts(config.distill.unlabelled_file or (), _unlabelled_options(config))}
    files |= {name: file_parts(config.values.get(name) or (), config.read, labelled=True) for name in _SPLITS.values()}
    files["validation_file"] = files["validation_file"] or saved_validation_parts(config.run.train_file or ())
    return files


class DistillationData:
    """The texts of a run.

    Attributes:
        train: the labelled examples to learn.
        scored: the validation set as `eval` and the test set as `test`, where they are given.
        documents: the text to pretrain on.
        pool: the texts for the teacher to label, in the order in which they are taken.
        markers: None if raw text suits the task. Otherwise the pool holds the labelled inputs, to make variants of, and
            these are the words that must stay as they are.
        unmarked: raw texts in which to mark entities, if the task has markers.
        hints: how the student is to read its input: as its teacher does, and in pairs if it learns from pairs.
    """

    pool: list[Example]

    def __init__(self, config: DistillConfig, teacher: Labeller, files: Files, seconds: float) -> None:
        """`seconds` is the budget, which limits how much text is read."""
        self.counts, self.markers, self.unmarked = ReadCounts(), None, list[Example]()
        self.parts, self.hints = files["unlabelled_file"], teacher.hints
        self.labelled_parts = {split: files[option] for split, option in _SPLITS.items()}
        self._read_labelled(config, teacher)
        self._read_unlabelled(config, teacher, seconds)
        pair_column = config.task.text_pair_column or self.counts.roles.get("pair") or self.hints.columns.get("pair")
        takes_pairs = not teacher.embeds and bool(pair_column or any(each.pair is not None for each in self.pool))
        if takes_pairs:
            self.hints = replace(self.hints, columns={"pair": pair_column or "text_pair", **self.hints.columns})
        markers = set() if teacher.task.is_tagger else markers_of(self.train, self.pool[:_SAMPLED_PIECES])
        if markers or (takes_pairs and all(each.pair is None for each in self.pool)):
            if not self.train:
                raise UsageError(
                    f"the teacher takes pairs, and {names_of(self.parts)} has no column {pair_column!r}; "
                    "name the second text with --text_pair_column, or give a --train_file of pairs"
                )
            self.unmarked = [] if takes_pairs else text.likest_first(self.pool, self.train)
            self.pool, self.markers = text.shuffled(self.train), markers
        elif self.train:  # a text that has a label needs none from the teacher
            self.pool = text.without(text.likest_first(self.pool, self.train), self.train)
        if len(self.pool) < LEAST_TEXTS:
            where = names_of(self.parts if self.markers is None else self.labelled_parts["train"])
            raise UsageError(f"{where} gives only {len(self.pool):,} distinct texts, and {LEAST_TEXTS} are the least")

    def _read_unlabelled(self, config: DistillConfig, teacher: Labeller, seconds: float) -> None:
        skipped, column = (
            self.counts.skipped,
            config.distill.unlabelled_column or _unlabelled_options(config).text_column,
        )
        held_out = HeldOut([example for examples in self.scored.values() for example in examples])
        names = column or config.read.text_column, config.task.text_pair_column
        labelled = [*self.train, *chain(*self.scored.values())]
        may_take_pairs = not (teacher.embeds or teacher.task.is_tagger or (labelled and labelled[0].pair is None))
        if may_take_pairs and (pairs := text.read_pairs(self.parts, names, teacher.hints, skipped)):
            pieces = [each for each in pairs if not any(side in held_out for side in text_of(each).split("\n"))]
            skipped["pairs with a text of the validation or test set"] += len(pairs) - len(pieces)
            documents = [[text_of(each)] for each in pieces]
        else:
            most = _CHARACTERS_PER_SECOND * seconds
            documents = text.read_sentences(self.parts, column, held_out, most, self.counts)
            lengths = [] if teacher.task.is_tagger else [len(text_of(each)) for each in self.train]
            texts, where = text.cut_pieces(documents, lengths), names_of(self.parts)
            pieces = [Example(where, x, None, "") for x in (text.with_phrases(texts) if teacher.embeds else texts)]
        self.pool = text.shuffled(pieces)
        self.documents = [*map(" ".join, documents), *(x for x in map(text_of, self.train) if x not in held_out)]

    def _read_labelled(self, config: DistillConfig, teacher: Labeller) -> None:
        parts = self.labelled_parts
        if parts["train"] and teacher.embeds:
            raise UsageError("an embedder's student learns only its teacher's vectors; drop train_file")
        columns = config.task.columns(config.read)
        splits = {name: read_examples(x, columns, self.counts, teacher.hints) for name, x in parts.items() if x}
        if splits:
            settle(list(splits.values()), teacher.hints, config.task.merge_labels, self.counts)
        for examples in splits.values():
            teacher.task.prepare_for_model(examples, teacher.names)
        train, self.scored = splits.pop("train", []), splits
        names = teacher.names
        for example in train:
            if unknown := teacher.task.with_unknown_labels([example], names, ReadCounts())[len(names) :]:
                raise UsageError(f"{example.where}: the teacher has no label {unknown[0]!r}, only {names[:100]}")
        self.train = text.without(train, chain(*splits.values()))
        self.counts.skipped["labelled examples also in the validation or test set"] += len(train) - len(self.train)

    def hold_out(self, most: int) -> list[Example]:
        """Take texts out of the pool, to measure the agreement on. Few are taken where that costs their labels."""
        count = min(most, len(self.pool) // (10 if self.markers is None else 30))
        taken, self.pool, given = self.pool[:count], self.pool[count:], len(self.train)
        self.train = text.without(self.train, taken)
        self.counts.skipped["labelled examples held out to measure the agreement"] += given - len(self.train)
        return taken
