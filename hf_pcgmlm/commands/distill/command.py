"""`pcgmlm distill`: try the teacher, label, learn, and measure the result."""

import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase, set_seed

from pcgmlm_runtime.description import Kind
from pcgmlm_runtime.files import Source
from pcgmlm_runtime.settings import READING_LENGTH

from ...calls import Data, ModelLike, as_options, open_models, restoring_process_state
from ...data.corpus.prepare import cache_folder
from ...data.tokenizing.encoder import suitability_warnings
from ...errors import UsageError
from ...finetuning.baseline import baseline_scores, baseline_warnings
from ...finetuning.data import tagger_chunk_length
from ...finetuning.models import content_key, model_digest
from ...finetuning.recipe import check_smoothing
from ...finetuning.trainer import train_classifier
from ...model.checkpoint import Checkpoint
from ...model.untrained import UntrainedParts
from ...options.base import Values, seconds_in
from ...options.classifiers import NOT_FOR_DISTILL, DistillOptions
from ...options.defaults import COMMON, DISTILLING, decay_default
from ...options.record import discard_checkpoints, list_checkpoints
from ...readers.documents import ReadCounts, names_of
from ...readers.labelled.examples import Example, text_of
from ...reports.cards import Card, data_sources
from ...reports.result import RunResult
from ...reports.summary import card_facts, fact_lines
from ...tasks.base import headline_interval
from ...training.base import BaseTrainer
from ...training.budget import Deadline, Throughput
from ...training.describe import card_metadata, command_line, source_section, training_facts
from ...training.devices import broadcast, prefers_bfloat16, without_autocast
from ...training.run import Run
from ...utils.atomic import check_unused
from ...utils.display import describe, duration
from ...utils.paths import Paths, without_root
from .choosing import marked_like, new_rare_tags_first, variants_of
from .data import DistillationData, Files, find_files
from .embedder import Embedder, EmbeddingModel
from .fitting import (
    described_classes,
    finetune_teacher,
    fit_head,
    frozen_teacher,
    load_teacher,
    needs_fitting,
    save_teacher,
)
from .inheriting import untrained_student
from .labeller import Labeller, TeacherLabels
from .progress import TEACHER_FOLDER, Progress
from .student import Student


@restoring_process_state()
def distill(
    teacher: ModelLike,
    *,
    unlabelled_dataset: Data | None = None,
    unlabelled_file: Paths | None = None,
    budget: str | None = None,
    student: ModelLike | None = None,
    train_file: Paths | None = None,
    labels: str | Sequence[str] | None = None,
    validation_file: Paths | None = None,
    output_dir: Source | None = None,
    **options: object,
) -> RunResult:
    """Teach a small model to answer as a large one does, and save it with its card. Runs `pcgmlm distill`.

    The same call continues a run that was interrupted.

    Args:
        teacher: a fine-tuned classifier or tagger, as `predict` takes it, or a sentence embedder's folder or name.
            A model without a head for the task is first fitted to `train_file` or `labels`.
        unlabelled_dataset: text in memory, like that which the model will meet: a `Dataset`, a DataFrame or a list.
        unlabelled_file: files, folders or globs of such text, instead of `unlabelled_dataset`.
        budget: the time for labelling and learning together, "30m" by default.
        student: a pretrained model to teach. By default a new one inherits the teacher's tokenizer and embeddings.
        train_file: labelled examples to learn beside the teacher's. In memory, they are `train_dataset`.
        labels: the classes' names, or a file with a name and a description on each line.
        validation_file: labelled examples to score both models on. `test_file` is used in the same way.
        output_dir: where the student goes, "distilled" by default.
        **options: any other flag of `pcgmlm distill`. Those of `TrainingArguments` apply to learning from the teacher.

    Returns:
        A dict of the student's metrics, its `agreement` with the teacher, and under `teacher` and `student` each one's
        `parameters`, `texts_per_second` and `scores`. It has the attributes `model`, `tokenizer` and `history`.

    Examples:
        >>> small = distill("dslim/bert-base-NER", unlabelled_file="news.txt", budget="1h")
        >>> predict(small, ["Ada Lovelace was born in London."])
    """
    given = {name: value for name, value in locals().items() if name not in ("teacher", "options")} | options
    (source,), given = open_models([teacher], given), as_options(given)
    if refused := [name for name in NOT_FOR_DISTILL if name in given]:
        raise UsageError(f"distill does not take {refused[0]}: the teacher and the budget settle that")
    run = _new_run(source, {**given, "resume_from_checkpoint": None})
    if run.options.is_sharded:
        raise UsageError("a student is small, and distill does not shard it; launch without FSDP and DeepSpeed")
    kinds = Kind.CLASSIFIER, Kind.TAGGER, Kind.EMBEDDER, Kind.PRETRAINED
    source.description.require(*kinds, wanted="a classifier or an embedder")
    files = find_files(run.options)
    progress = Progress(source, run, files, given)
    if progress.continues:
        overwrites = run.options.overwrite_output_dir or progress.done["overwrites"]
        resume = None if progress.done.get("learns_again") else "auto"
        run = _new_run(
            source, {**given, "resume_from_checkpoint": resume, "overwrite_output_dir": overwrites or not resume}
        )
    run.ends_at, run.hooks = progress.ends_at, {"callbacks": [progress]}
    with run:
        return Distillation(run, source, files, progress).distill()


def _new_run(teacher: Checkpoint, given: Values) -> Run[DistillOptions]:
    options = DistillOptions.of({**given, "how_to_continue": "Run the same command again to continue."})
    return Run(options.fill({**COMMON, **DISTILLING, **decay_default(options, 0.8)}), teacher)


_TIMED_TEXTS, _HELD_OUT_TEXTS, _SEARCHED_TEXTS = 64, 1000, 2000  # the last: for a second label, before giving up
_HELD_OUT_SHARE, _SCORING_SHARE = 0.04, 0.1  # of the budget: the most that the teacher spends on each
_TUNING_SHARE, _SELF_TRAINING_SHARE = 0.4, 0.15  # of the budget: the most that fitting a teacher takes
_TEXTS_FOR_AXES, _CHECKED_TEXTS = 128, 1000
_CHUNK = 256  # texts that each process labels between two writes to the cache
_LEAST_STEPS, _CLOSING_SECONDS = 20, 3.0


class Distillation:
    def __init__(self, run: Run[DistillOptions], source: Checkpoint, files: Files, progress: Progress) -> None:
        self.run, self.source, self.progress = run, source, progress
        self.options, self.args = options, _ = run.options, run.args
        self.output, self.budget = Path(options.output_dir), seconds_in(progress.done["budget"])
        own = progress.done.get("student")  # a pretrained one in the run's folder
        self.given_student = options.student or (own and self.output / own)
        digest, fitted = progress.done["contents"]["the teacher"], self.output / TEACHER_FOLDER
        if needs_fitting(source, options):
            if not progress.done.get("has_fitted_teacher"):
                self._fit_teacher(files)
            source = Checkpoint(str(fitted))
            digest = broadcast(model_digest(source))
        is_embedder = source.description.kind is Kind.EMBEDDER
        self._read_for(
            Embedder(source, self.args.device) if is_embedder else load_teacher(source, options, self.args.device),
            files,
        )
        teacher = self.teacher
        if progress.done.get("encodes_words_alone") and not teacher.embeds:
            teacher.predictor.settings = replace(teacher.predictor.settings, encodes_words_alone=True)
        name = progress.done.get("labels_folder", f"labels-{content_key([digest, options.truncate])}")
        self.labels = TeacherLabels(teacher, cache_folder(options.cache_dir, name))

    def _read_for(self, teacher: Labeller, files: Files) -> None:
        check_smoothing(self.options, teacher.task)
        self.teacher = teacher
        if not hasattr(self, "data"):  # fitting a head has read it already
            self.data = DistillationData(self.options, teacher, files, self.progress.done)

    def _fit_teacher(self, files: Files) -> None:
        """Give the teacher a head for the task, and save it in the run's folder."""
        options, progress, folder = self.options, self.progress, self.output / TEACHER_FOLDER
        if not (progress.continues or options.overwrite_output_dir):
            check_unused(folder, "name it as the teacher, or pass --overwrite_output_dir")
        if teacher := frozen_teacher(self.source, options):
            self.run.log(["== Fitting the teacher's head"])
            self._read_for(teacher, files)
            if self.args.should_save:
                teacher.model.to(self.args.device)
                pool = self.data.pool if self.data.markers is None else []
                fit_head(teacher, self.data.train, described_classes(options), pool, _SELF_TRAINING_SHARE * self.budget)
                save_teacher(teacher, folder)
            broadcast(None)  # the other processes wait here
        else:
            self.run.log(["== Fine-tuning the teacher"])
            continues = progress.continues and bool(broadcast(list_checkpoints(folder)))
            progress.save(has_begun_teacher=True)
            finetune_teacher(self.source, options, folder, _TUNING_SHARE * progress.seconds_left(), continues, progress)
        progress.save(has_begun_teacher=True, has_fitted_teacher=True)

    def distill(self) -> RunResult:
        data, counts = self.data, self.data.counts
        facts = {"unlabelled texts": len(data.pool), "train examples": len(data.train)}
        self.warnings = counts.warnings() + self._tokenizer_warnings("teacher", self.teacher.tokenizer)
        self.run.log(fact_lines({**facts, "skipped": describe(counts.skipped)}, self.warnings))
        self._try_teacher()
        set_seed(self.args.seed)
        given = self.given_student
        source = Checkpoint.open(given) if given else untrained_student(self.teacher, data.documents, self.options)
        student = Student(source, not given, self.labels, self.options, self.held_out, data.hints)
        if warnings := self._tokenizer_warnings("student", student.tokenizer):
            self.warnings += warnings
            self.run.log(fact_lines({}, warnings))
        student.add_labelled(data.train)
        seconds_per_text = broadcast(student.seconds_per_text(self.timed, self.args.device)) / self.args.world_size
        self._label(student, seconds_per_text)
        return self._finish(student, self._learn(student, seconds_per_text))

    def _tokenizer_warnings(self, whose: str, tokenizer: PreTrainedTokenizerBase) -> list[str]:
        sample = list(map(text_of, self.data.pool[:: 1 + len(self.data.pool) // _CHECKED_TEXTS]))
        return [f"for the {whose}, {warning}" for warning in suitability_warnings(tokenizer, sample)]

    def _try_teacher(self) -> None:
        """Measure the teacher, choose its precision, and refuse a text from which it could teach nothing."""
        teacher, data, done = self.teacher, self.data, self.progress.done
        self.timed = list(map(teacher.as_input, data.pool[: min(_TIMED_TEXTS, len(data.pool) // 10)]))
        speed = done.get("speed") or broadcast(teacher.prediction_speed(self.timed))
        affordable = max(len(self.timed), int(_HELD_OUT_SHARE * self.budget * speed))
        self.held_out = list(map(teacher.as_input, data.hold_out(min(_HELD_OUT_TEXTS, affordable))))
        has_own_tokens = self.given_student or self.options.vocab_size
        shares_tokens = teacher.task.is_tagger or not has_own_tokens  # a tagger's states are those of whole words
        if teacher.has_states and shares_tokens and done.get("teaches_states", True):
            self.labels.include_states(self.held_out[:_TEXTS_FOR_AXES])
        outputs, searched = self.labels.logits(self.held_out), data.pool[:_SEARCHED_TEXTS]  # labelled in float32
        if not done.get("has_fitted_teacher") and teacher.has_untrained_head(outputs):
            raise UsageError(f"the head of {self.source} was never trained; train it with `pcgmlm finetune`")
        precision = done.get("precision") or teacher.fastest_precision(self.timed, self.labels.cached_precision())
        self.labels.switch_to(teacher.in_precision(broadcast(precision), self.timed))
        while teacher.only_answer(outputs) and searched:
            outputs += self.labels.logits(list(map(teacher.as_input, searched[:_CHUNK])))
            searched = searched[_CHUNK:]
        self._refuse_one_answer(outputs)
        most = max(200, _SCORING_SHARE * self.budget * speed)
        self.scored = {name: examples[:: math.ceil(len(examples) / most)] for name, examples in data.scored.items()}
        if "teacher_scores" not in done:
            self._discard_checkpoints()  # of a run that this one replaces
            scores, intervals = self._scores(teacher)
            names = teacher.task.with_unknown_labels(list(chain(*self.scored.values())), teacher.names, ReadCounts())
            baseline = baseline_scores(teacher.task, data.train, self.scored, names, self.budget)
            self.progress.save(speed=speed, teacher_scores=scores, teacher_intervals=intervals, baseline=baseline)
        self.progress.save(precision=self.labels.teacher.precision)

    def _refuse_one_answer(self, outputs: list[Tensor]) -> None:
        if answer := self.teacher.only_answer(outputs):
            raise UsageError(
                f"the teacher gives all of {len(outputs):,} texts from {names_of(self.data.parts)} the answer "
                f"{answer}, so a student could learn nothing; give text like that which the teacher was trained on"
            )

    def _discard_checkpoints(self) -> None:
        if self.args.should_save:
            discard_checkpoints(self.output)
            if self.progress.done.get("has_fitted_teacher"):  # otherwise that folder is not this run's
                discard_checkpoints(self.output / TEACHER_FOLDER)

    def _scores(self, model: Labeller) -> tuple[dict[str, float], dict[str, list[float]]]:
        """Return a model's scores on the validation and test sets, and the 95% interval of each set's main one."""
        scores, intervals = dict[str, float](), dict[str, list[float]]()
        for split, examples in self.scored.items():
            outcomes = model.outcomes(examples)
            scores |= {f"{split}_{name}": value for name, value in model.scores(outcomes).items()}
            intervals[f"{split}_{model.task.headline_metric}"] = headline_interval(model.task, outcomes)
        return scores, intervals

    def _texts(self) -> Iterator[Example]:
        if self.teacher.task.is_tagger and not self.data.train:
            return new_rare_tags_first(self.data.pool, self.labels, _CHUNK * self.args.world_size)
        if self.data.markers is None:
            return map(self.teacher.as_input, self.data.pool)
        marked = marked_like(self.data.pool, self.data.markers, self.data.unmarked)
        given = self.data.pool if self.data.has_only_labelled_texts else []  # for the teacher's hidden states
        return chain(
            map(self.teacher.as_input, given),
            marked,
            map(self.teacher.as_input, variants_of(self.data.pool, self.data.markers)),
        )

    def _label(self, student: Student, seconds_per_text: float) -> None:
        """Label until the time that is left is what the student needs for the texts so far.

        The cheaper a label is, the fewer passes it gets, since a new text then teaches more than a repeated one.
        """
        texts, progress, outputs = self._texts(), self.progress, list[Tensor]()
        fewest, usual, _ = student.passes
        cost = 1 / (progress.done["speed"] * self.args.world_size * seconds_per_text)  # of a label, in passes
        if (wanted := progress.done.get("taught_texts")) is None:
            self.run.log([f"== Labelling with the teacher, in {self.labels.teacher.precision}"])
        with tqdm(unit=" texts", leave=False, disable=None if self.args.process_index == 0 else True) as bar:
            texts = texts if wanted is None else islice(texts, wanted)
            while chunk := broadcast(list(islice(texts, _CHUNK * self.args.world_size))):
                is_cached = self.labels.has(chunk)
                passes = fewest if is_cached else min(usual, max(fewest, cost))
                needed = passes * seconds_per_text * len(student.data.train)
                if wanted is None and outputs and progress.seconds_left() < needed:
                    break
                student.add_taught(chunk, taught := self.labels(chunk))
                outputs += [each.logits for each in taught]
                bar.update(len(chunk))
                if not is_cached:
                    progress.save()
        self._refuse_one_answer(outputs)  # the budget may have reached no text with another answer
        progress.save(taught_texts=len(outputs))

    def _learn(self, student: Student, seconds_per_text: float) -> dict[str, float]:
        run, train = self.run, student.data.train
        run.apply({**student.recipe(), "bf16": prefers_bfloat16(self.args, student.config)})
        if run.options.is_new_run and run.options.fills_budget:
            batch_size = run.options.global_batch_size(self.args.world_size)
            seconds, scored = seconds_per_text * batch_size, [self.held_out, *self.scored.values()]
            closing = _CLOSING_SECONDS + seconds_per_text * sum(map(len, scored)) / 2
            most = max(_LEAST_STEPS, student.passes.most * len(train) // batch_size)
            steps = min(most, max(_LEAST_STEPS, int((self.progress.seconds_left() - closing) / seconds)))
            if steps > _LEAST_STEPS:
                run.follow_clock(
                    steps, Deadline(steps * seconds, Throughput(seconds, 0.0), most, closing_seconds=closing)
                )
            else:
                run.choose(max_steps=steps)
        run.plan(len(train))
        self.progress.done.pop("learns_again", None)  # stored with the first new checkpoint
        given = f", and {len(self.data.train):,} labelled examples" if self.data.train else ""
        run.log([f"== Learning from {self.progress.done['taught_texts']:,} teacher-labelled texts{given}", *run.notes])
        model, write = student.model, None
        if isinstance(model, EmbeddingModel):
            write = partial(model.save, tokenizer=student.tokenizer, length=student.encoder.max_length)
        return train_classifier(run, model, student.data, student.loss, write)[1]

    def _trained(self, student: Student, trainer: BaseTrainer) -> Labeller:
        """Make the trainer's model ready to be saved, and return it as a user will have it."""
        model = without_autocast(trainer)
        student.finish()
        if isinstance(model, EmbeddingModel):
            files = model.files(student.encoder.max_length)
            trainer.model, trainer.untrained = model.base_model, UntrainedParts(files=files)
            with tempfile.TemporaryDirectory() as folder:
                model.save(Path(folder), student.tokenizer, student.encoder.max_length)
                return Embedder(folder, self.args.device)
        if student.task.is_tagger:
            setattr(model.config, READING_LENGTH, tagger_chunk_length(student.data.train, student.encoder.max_length))
        return Labeller(model, student.tokenizer, student.task, self.options.truncate)

    def _finish(self, student: Student, train_metrics: dict[str, float]) -> RunResult:
        run, options, trainer, done, data = self.run, self.options, self.run.trainer, self.progress.done, self.data
        trained = self._trained(student, trainer)
        (metrics, intervals), train = self._scores(trained), student.data.train

        def figures(model: Labeller, speed: float, scores: Values, intervals: Values) -> Values:
            return {"parameters": model.parameters, "texts_per_second": speed, "scores": scores, "intervals": intervals}

        agreement, learning_warnings = trained.agreement(self.held_out, self.labels.logits(self.held_out))
        baseline = done.get("baseline", {})
        learning_warnings = learning_warnings or baseline_warnings(student.task, metrics, baseline)
        result = RunResult(
            baseline=baseline,
            agreement=agreement,
            warnings=self.warnings,
            learning_warnings=learning_warnings,
            teacher=figures(self.teacher, done["speed"], done["teacher_scores"], done.get("teacher_intervals", {})),
            student=figures(trained, trained.prediction_speed(self.timed), metrics, intervals),
            scored_examples={name: len(examples) for name, examples in self.scored.items()},
            held_out_texts=len(self.held_out),
            given_examples={name: len(examples) for name, examples in data.scored.items()},
            taught_texts=done["taught_texts"],
            available_texts=len(data.pool) if data.markers is None else None,
            train_examples=len(data.train),
            teacher_precision=done["precision"],
            skipped=dict(+data.counts.skipped),
            plan=run.describe(trainer.model.num_parameters(), len(train), student.mean_length),
            seconds=time.monotonic() - self.progress.started,
        )
        sections = {"Teacher": source_section(self.source)}
        if done.get("has_fitted_teacher"):
            result["teacher"]["directory"] = str(self.output / TEACHER_FOLDER)
            sections["Teacher"] |= {
                "fitted to": f"{len(data.train):,} labelled examples" if data.train else "the classes' names"
            }
        if options.student:
            sections["Source model"] = source_section(Checkpoint.open(options.student))
        parts = data.labelled_parts
        card = Card(
            self.output.resolve().name,
            student.task.pipeline,
            trainer.model,
            options.student and str(options.student),
            None,
            data_sources([*data.parts, *parts["train"]], parts["eval"], bool(parts["eval"]), parts["test"]),
            sections
            | {"Training": training_facts(result["plan"], trainer) | {"time in all": duration(result["seconds"])}},
            metrics,
            command_line(options.as_given(), self.args.world_size, [self.source], for_card=True),
            learning_warnings,
            about=card_metadata(options, student.tokenizer),
            truncates=options.truncate,
            teacher=without_root(self.source),
            beside_teacher=card_facts(result),
        )
        result.update(run.save(card, train_metrics, metrics), **metrics)
        if self.args.should_save:
            self.progress.path.unlink()
        self._discard_checkpoints()
        return result.with_model(without_autocast(trainer), trainer)
