"""The stages of a distillation: try the teacher, pretrain the student, label, learn, and measure the result."""

import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase, TrainingArguments, set_seed

from pcgmlm_runtime.settings import READING_LENGTH

from ...config.options import seconds_in
from ...config.record import discard_checkpoints
from ...config.resolve import DistillConfig
from ...config.trainer_options import MUON
from ...data.corpus.prepare import cache_folder
from ...data.labelled.examples import Example
from ...data.reading.documents import names_of
from ...data.tokenizing.coverage import suitability_warnings
from ...errors import UsageError
from ...model.io.loading import ModelSource
from ...model.io.untrained import UntrainedParts
from ...reports.cards import Card, data_sources
from ...reports.distillation import card_facts
from ...reports.summary import fact_lines
from ...training.classifier import ClassifierTrainer
from ...training.distributed import broadcast
from ...utils.atomic import check_unused
from ...utils.display import describe, duration
from ...utils.paths import without_root
from ..budget.deadline import Deadline, can_correct_total
from ..common.arguments import Schedule, log, training_arguments
from ..common.describe import card_metadata, command_line, plan_of, training_facts
from ..common.length import change_length, with_fixed_warmup
from ..common.pretrained import load_pretrained
from ..common.result import RunResult
from ..common.source import source_section
from ..common.train import PRETRAINED_FOLDER, save_run
from ..compare.store import content_key
from ..finetune.data import tagger_window
from ..finetune.recipe import check_smoothing, default_batch_size, default_learning_rate, prefers_bfloat16
from ..finetune.train import train_classifier
from .data import DistillationData, Files
from .embedder import Embedder
from .embedding_model import EmbeddingModel
from .labeller import Labeller
from .labels import TeacherLabels
from .markers import marked_like
from .progress import Progress
from .rare_tags import new_rare_tags_first
from .student import EmbedderStudent, NewEmbedder, Student, pretrain_student, untrained_student
from .text import text_of
from .variants import variants_of

_TIMED_TEXTS, _HELD_OUT_TEXTS, _SEARCHED_TEXTS = 64, 1000, 2000  # the last: for a second label, before giving up
_HELD_OUT_SHARE, _SCORING_SHARE = 0.04, 0.1  # of the budget: the most that the teacher spends on each
_TEXTS_FOR_AXES, _CHECKED_TEXTS = 128, 1000
_CHUNK = 256  # texts that each process labels between two writes to the cache
_LEAST_STEPS, _CLOSING_SECONDS = 20, 3.0


class Distillation:
    def __init__(
        self,
        source: ModelSource,
        teacher: Labeller,
        config: DistillConfig,
        args: TrainingArguments,
        files: Files,
        progress: Progress,
    ) -> None:
        self.source, self.teacher, self.config, self.args, self.progress = source, teacher, config, args, progress
        self.output, self.budget = Path(config.trainer.output_dir), seconds_in(progress.done["budget"])
        check_smoothing(config, teacher.task)
        self.data = DistillationData(config, teacher, files, self.budget)
        self.pretrains = not (teacher.embeds or config.distill.student)
        if self.pretrains and not (progress.continues or config.run.overwrite_output_dir):
            check_unused(self.output / PRETRAINED_FOLDER, "name it as --student, or pass --overwrite_output_dir")
        if "labels_folder" in progress.done and not teacher.embeds:  # release 0.4.0 gave every tagger single words
            teacher.predictor.settings = replace(teacher.predictor.settings, encodes_words_alone=True)
        key = content_key([progress.done["contents"]["the teacher"], config.task.truncate])
        name = progress.done.get("labels_folder", f"labels-{key}")
        self.labels = TeacherLabels(teacher, cache_folder(config.distill.cache_dir, name))

    def run(self) -> RunResult:
        data, counts = self.data, self.data.counts
        facts = {"unlabelled texts": len(data.pool), "train examples": len(data.train)}
        self.warnings = counts.warnings() + self._tokenizer_warnings("teacher", self.teacher.tokenizer)
        log(self.args, fact_lines({**facts, "skipped": describe(counts.skipped)}, self.warnings))
        self._try_teacher()
        kind, student_source = self._new_student()
        set_seed(self.args.seed)
        student = kind(student_source, self.labels, self.config, self.held_out, data.hints)
        if warnings := self._tokenizer_warnings("student", student.tokenizer):
            self.warnings += warnings
            log(self.args, fact_lines({}, warnings))
        student.add_labelled(data.train)
        seconds_per_text = broadcast(student.seconds_per_text(self.timed, self.args.device)) / self.args.world_size
        self._label(student, student_source, seconds_per_text)
        if not self.config.checkpoint:
            student.initialize()
        return self._finish(student, *self._learn(student, seconds_per_text))

    def _tokenizer_warnings(self, whose: str, tokenizer: PreTrainedTokenizerBase) -> list[str]:
        sample = list(map(text_of, self.data.pool[:: 1 + len(self.data.pool) // _CHECKED_TEXTS]))
        return [f"for the {whose}, {warning}" for warning in suitability_warnings(tokenizer, sample)]

    def _new_student(self) -> tuple[type[Student], ModelSource]:
        if given := self.config.distill.student:
            return EmbedderStudent if self.teacher.embeds else Student, given
        if self.teacher.embeds:
            del self.data.pool[NewEmbedder.most_texts :]
            set_seed(self.args.seed)
            return NewEmbedder, untrained_student(self.data.documents, self.config)
        folder = self.output / PRETRAINED_FOLDER
        if "pretrained_tokens" not in self.progress.done:
            log(self.args, ["== Pretraining the student"])
            pretrain_student(folder, self.data.documents, self.teacher, self.config, self.args, self.progress)
        return Student, str(folder)

    def _try_teacher(self) -> None:
        """Measure the teacher, choose its precision, and refuse a text from which it could teach nothing."""
        teacher, data, done = self.teacher, self.data, self.progress.done
        self.timed = list(map(teacher.as_input, data.pool[: min(_TIMED_TEXTS, len(data.pool) // 10)]))
        speed = done.get("speed") or broadcast(teacher.prediction_speed(self.timed))
        affordable = max(len(self.timed), int(_HELD_OUT_SHARE * self.budget * speed))
        self.held_out = list(map(teacher.as_input, data.hold_out(min(_HELD_OUT_TEXTS, affordable))))
        if teacher.teaches_states:
            self.labels.include_states(self.held_out[:_TEXTS_FOR_AXES])
        outputs, searched = self.labels(self.held_out), data.pool[:_SEARCHED_TEXTS]  # these are labelled in float32
        if teacher.has_untrained_head(outputs):
            raise UsageError(f"the head of {self.source} was never trained; train it with `pcgmlm finetune`")
        precision = done.get("precision") or teacher.fastest_precision(self.timed, self.labels.cached_precision())
        self.labels.switch_to(teacher.in_precision(broadcast(precision), self.timed))
        while teacher.only_answer(outputs) and searched:
            outputs += self.labels(list(map(teacher.as_input, searched[:_CHUNK])))
            searched = searched[_CHUNK:]
        self._refuse_one_answer(outputs)
        most = max(200, _SCORING_SHARE * self.budget * speed)
        self.scored = {name: examples[:: math.ceil(len(examples) / most)] for name, examples in data.scored.items()}
        if not self.progress.continues:
            self._discard_checkpoints()  # of a run that this one replaces
            self.progress.save(speed=speed, teacher_scores=self._scores(teacher))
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
            if self.pretrains:  # otherwise that folder is not this run's
                discard_checkpoints(self.output / PRETRAINED_FOLDER)

    def _scores(self, model: Labeller) -> dict[str, float]:
        return {f"{split}_{name}": x for split, some in self.scored.items() for name, x in model.scores(some).items()}

    def _texts(self, student_source: ModelSource) -> Iterator[Example]:
        if self.teacher.task.is_tagger and not self.data.train:
            return new_rare_tags_first(self.data.pool, self.labels, _CHUNK * self.args.world_size)
        if self.data.markers is None:
            return map(self.teacher.as_input, self.data.pool)
        marked = marked_like(self.data.pool, self.data.markers, self.data.unmarked)
        return chain(marked, variants_of(self.data.pool, self.data.markers, *load_pretrained(student_source)))

    def _label(self, student: Student, student_source: ModelSource, seconds_per_text: float) -> None:
        """Label until the time that is left is what the student needs for the texts so far.

        The cheaper a label is, the fewer passes it gets, since a new text then teaches more than a repeated one.
        """
        texts, progress, outputs = self._texts(student_source), self.progress, list[Tensor]()
        fewest, usual, _ = student.passes
        cost = 1 / (progress.done["speed"] * self.args.world_size * seconds_per_text)  # of a label, in passes
        if (wanted := progress.done.get("taught_texts")) is None:
            log(self.args, [f"== Labelling with the teacher, in {self.labels.teacher.precision}"])
        with tqdm(unit=" texts", leave=False, disable=None if self.args.process_index == 0 else True) as bar:
            texts = texts if wanted is None else islice(texts, wanted)
            while chunk := broadcast(list(islice(texts, _CHUNK * self.args.world_size))):
                is_cached = self.labels.has(chunk)
                passes = fewest if is_cached else min(usual, max(fewest, cost))
                needed = passes * seconds_per_text * len(student.data.train)
                if wanted is None and outputs and progress.seconds_left() < needed:
                    break
                outputs += self.labels(chunk)
                student.add_taught(chunk, outputs[-len(chunk) :])
                bar.update(len(chunk))
                if not is_cached:
                    progress.save()
        self._refuse_one_answer(outputs)  # the budget may have reached no text with another answer
        progress.save(taught_texts=len(outputs))

    def _learn(self, student: Student, seconds_per_text: float) -> tuple[ClassifierTrainer, Schedule, dict[str, float]]:
        config, args, train, deadline = self.config, self.args, student.data.train, None
        if not config.sources.recorded:
            config = config.with_defaults(
                per_device_train_batch_size=max(default_batch_size(length := student.mean_length), int(1024 / length)),
                learning_rate=min(student.highest_learning_rate, 3 * default_learning_rate(student.config)),
                **({"optim": MUON} if student.suits_muon else {}),
                token_dropout=0.1 * (student.task.is_tagger and student.tokenizer.mask_token_id is not None),
                standardize_labels=student.task.name == "regression",
                bf16=prefers_bfloat16(args, student.config),
            )
        if not config.sources.recorded and not {"max_steps", "num_train_epochs"} & config.sources.user.keys():
            batch_size, scored = config.global_batch_size(args.world_size), [self.held_out, *self.scored.values()]
            closing, seconds = (
                _CLOSING_SECONDS + seconds_per_text * sum(map(len, scored)) / 2,
                seconds_per_text * batch_size,
            )
            most = max(_LEAST_STEPS, student.passes.most * len(train) // batch_size)
            steps = min(most, max(_LEAST_STEPS, int((self.progress.seconds_left() - closing) / seconds)))
            config = with_fixed_warmup(config.with_choices(max_steps=steps), steps)
            if can_correct_total(config, args) and steps > _LEAST_STEPS:
                deadline = Deadline(self.progress.ends_at, steps * seconds, seconds, 0.0, 0.0, closing, most)
        config, notes = change_length(Schedule(config, args.world_size, len(train)), config)
        schedule = Schedule(config, args.world_size, len(train))
        log(args, [f"== Learning from {len(train):,} sequences", *notes])
        args, hooks = training_arguments(schedule.trainer_values(False)), {"callbacks": [self.progress]}
        model, write = student.model, None
        if isinstance(model, EmbeddingModel):
            write = partial(model.save, tokenizer=student.tokenizer, length=student.encoder.max_length)
        trainer, metrics = train_classifier(model, schedule, args, student.data, self.source, hooks, deadline, write)
        return trainer, schedule, metrics

    def _trained(self, student: Student, trainer: ClassifierTrainer) -> Labeller:
        """Make the trainer's model ready to be saved, and return it as a user will have it."""
        model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        model.config.update(student.own_dropout)
        student.remove_states_head()
        if isinstance(model, EmbeddingModel):
            files = model.files(student.encoder.max_length)
            trainer.model, trainer.untrained = model.base_model, UntrainedParts(files=files)
            with tempfile.TemporaryDirectory() as folder:
                model.save(Path(folder), student.tokenizer, student.encoder.max_length)
                return Embedder(folder, self.args.device)
        if student.task.is_tagger:
            setattr(model.config, READING_LENGTH, tagger_window(student.data.train, student.encoder.max_length))
        return Labeller(model, student.tokenizer, student.task, self.config.task.truncate)

    def _finish(
        self, student: Student, trainer: ClassifierTrainer, schedule: Schedule, train_metrics: dict[str, float]
    ) -> RunResult:
        trained, done, data, config = self._trained(student, trainer), self.progress.done, self.data, self.config
        metrics, train = self._scores(trained), student.data.train

        def figures(model: Labeller, speed: float, scores: dict[str, float]) -> dict[str, Any]:
            return {"parameters": model.parameters, "texts_per_second": speed, "scores": scores}

        agreement, learning_warnings = trained.agreement(self.held_out, self.labels(self.held_out))
        result = RunResult(
            agreement=agreement,
            warnings=self.warnings,
            learning_warnings=learning_warnings,
            teacher=figures(self.teacher, done["speed"], done["teacher_scores"]),
            student=figures(trained, trained.prediction_speed(self.timed), metrics),
            scored_examples={name: len(examples) for name, examples in self.scored.items()},
            held_out_texts=len(self.held_out),
            given_examples={name: len(examples) for name, examples in data.scored.items()},
            taught_texts=done["taught_texts"],
            available_texts=len(data.pool) if data.markers is None else None,
            train_examples=len(data.train),
            pretrained_tokens=done.get("pretrained_tokens"),
            teacher_precision=done["precision"],
            skipped=dict(+data.counts.skipped),
            plan=plan_of(schedule, trainer.args, trainer.model.num_parameters(), len(train), student.mean_length),
            seconds=time.monotonic() - self.progress.started,
        )
        sections = {"Teacher": source_section(self.source)}
        sections |= {"Source model": source_section(config.distill.student)} if config.distill.student else {}
        parts = data.labelled_parts
        card = Card(
            self.output.resolve().name,
            student.task.pipeline,
            trainer.model,
            config.distill.student and str(config.distill.student),
            None,
            data_sources([*data.parts, *parts["train"]], parts["eval"], bool(parts["eval"]), parts["test"]),
            sections
            | {"Training": training_facts(result["plan"], trainer) | {"time in all": duration(result["seconds"])}},
            metrics,
            command_line(
                config.resolve(replace(config.sources, resume=None)), self.args.world_size, self.source, for_card=True
            ),
            learning_warnings,
            about=card_metadata(config, student.tokenizer),
            truncates=config.task.truncate,
            teacher=without_root(self.source),
            beside_teacher=card_facts(result),
        )
        result.update(save_run(schedule.config, trainer, card, train_metrics, metrics) | metrics)
        if self.args.should_save:
            self.progress.path.unlink()
        self._discard_checkpoints()
        return result.with_model_of(trainer)
