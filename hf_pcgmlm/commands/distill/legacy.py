"""Continuing an unfinished distillation of format 1, which stored one hash of its whole command."""

from pathlib import Path
from typing import Any

from ...config.resolve import DistillConfig
from ...config.resume import recordable
from ...model.io.loading import ModelSource
from ...utils.paths import InMemory, file_digest
from ..common.digest import NOT_THE_MODEL, model_digest
from ..compare.store import content_key
from .data import Files

_RELEASE = "0.3.0"  # the version that release 0.4.0 gave as its own


def _teacher_digest(source: ModelSource) -> str:
    if isinstance(source, InMemory) or not Path(source).is_dir():
        return model_digest(source)
    paths = [path for path in Path(source).iterdir() if path.is_file() and not any(map(path.match, NOT_THE_MODEL))]
    return content_key({path.name: file_digest(path) for path in paths}, _RELEASE)


def migrated_progress(
    done: dict[str, Any], new: dict[str, Any], teacher: ModelSource, config: DistillConfig, files: Files
) -> dict[str, Any]:
    """Return the record in today's format. `new` is that of a run which this command would start."""
    digest, contents = _teacher_digest(teacher), [part.digest() for parts in files.values() for part in parts]
    if done.get("key") != content_key([digest, recordable(config.sources.user), contents], _RELEASE):
        return done | new | {"is_another_command": True}
    return done | new | {"labels_folder": f"labels-{digest}" + "-truncated" * config.task.truncate}
