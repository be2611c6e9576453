"""The description of a folder that `pcgmlm prepare` wrote, and the options that such a folder settles."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from pcgmlm_runtime.files import check_format, read_json

from ..errors import UsageError
from ..migrations import migrated_manifest
from ..utils.paths import as_list, file_digest
from .base import ReadOptions, Values
from .record import recordable

NEW_TOKENIZER_OPTIONS = ("tokenizer_type", "vocab_size", "do_lower_case", "strip_accents", "kmer_size")
MANIFEST, PREPARED_FORMAT = "pcgmlm_prepared.json", 1
# These have had their effect on the prepared text, and `train` does not use them again.
CONSUMED = (
    *("validation_file", "dataset_name", "dataset_config_name", "add_tokens", "tokenizer_name"),
    *ReadOptions.names(),
)


@dataclass(frozen=True)
class Manifest:
    """docs/budget.md describes each field."""

    settled: Values  # options that `train` must use as they are
    consumed: Values
    suggested: Values  # options of the model that `train` uses unless it is given others
    tokenizer: str  # "trained", "model" for the pretrained model's own, or "given"
    train_names: list[str]
    validation_names: list[str]
    characters: float | None
    file_sizes: dict[str, int]
    sha256: dict[str, str]  # of the files that have a checksum
    pcgmlm_format: int = PREPARED_FORMAT

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(asdict(self), indent=1), encoding="utf-8")


@dataclass(frozen=True)
class PreparedFolder:
    path: Path
    manifest: Manifest

    @classmethod
    def find(cls, train_file: object) -> "PreparedFolder | None":
        """The prepared folder that `train_file` names, or None if it names ordinary data."""
        names = as_list(train_file or ())  # type: ignore[arg-type]
        path = next((Path(name) for name in names if Path(name, MANIFEST).is_file()), None)
        if path is None:
            return None
        if len(names) > 1:
            raise UsageError(f"{path} is prepared, so it must be the only train_file; prepare all the text together")
        stored = migrated_manifest(read_json(path / MANIFEST))
        check_format(stored, path / MANIFEST, PREPARED_FORMAT)
        if missing := [field.name for field in fields(Manifest) if field.name not in stored]:
            raise UsageError(f"{path / MANIFEST} is damaged: it has no {missing[0]!r}")
        return cls(path, Manifest(**{field.name: stored[field.name] for field in fields(Manifest)}))

    def check_files(self) -> None:
        for name, size in self.manifest.file_sizes.items():
            file, digest = self.path / name, self.manifest.sha256.get(name)
            if not file.is_file() or file.stat().st_size != size or (digest and file_digest(file) != digest):
                raise UsageError(f"{file} is missing or incomplete, or has changed; copy the prepared folder again")

    def apply(self, user: Values, resuming: bool) -> tuple[Values, Values]:
        """The user's options that still apply, and those that the folder adds. A contradiction is refused."""
        manifest, given = self.manifest, recordable(user)
        prepared_with = {**dict.fromkeys((*CONSUMED, *NEW_TOKENIZER_OPTIONS)), **manifest.consumed, **manifest.settled}
        own_tokenizer = str(self.path / "tokenizer")
        for name, value in prepared_with.items():
            if given.get(name, value) not in (value, own_tokenizer):
                was = f"--{name} {value}" if value is not None else f"no --{name}"
                raise UsageError(
                    f"{self.path} was prepared with {was}; drop that option, or run `pcgmlm prepare` again"
                )
        added = dict(manifest.settled)
        if not resuming and not {"size", "config_name", "model_name_or_path"} & user.keys():
            added |= manifest.suggested
        pretrained = {**added, **user}.get("model_name_or_path")
        if manifest.tokenizer == "trained" and pretrained:
            raise UsageError(
                f"{self.path} has a tokenizer of its own; prepare it with --model_name_or_path {pretrained}"
            )
        if not resuming and (manifest.tokenizer == "given" or (manifest.tokenizer == "model" and not pretrained)):
            added["tokenizer_name"] = own_tokenizer
        kept = {name: value for name, value in user.items() if name not in (*CONSUMED, *manifest.consumed)}
        return kept, {name: value for name, value in added.items() if name not in kept and value is not None}
