"""The cache of a teacher's outputs."""

from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from ...errors import UsageError, as_usage_error
from ...finetuning.models import NO_TOKEN
from ...migrations import migrated_labels
from ...readers.labelled.examples import Example
from ...training.devices import broadcast
from ...utils.atomic import replace_file
from .labeller import Labeller
from .states import Outputs, principal_axes

_AXES, _STATES = "axes", ".states"  # the second follows a text's hash


class TeacherLabels:
    """A folder of files with each text's logits and states, named by its hash. The first process alone uses the folder.

    Outputs in a reduced precision are kept in a subfolder of its name, so that none is taken for a float32 one.
    """

    def __init__(self, teacher: Labeller, folder: Path) -> None:
        self.teacher, self.folder, self.processes = teacher, folder, PartialState()
        self._known, self._salt = self._read(), b""

    def _read(self) -> dict[str, Tensor]:
        known: dict[str, Tensor] = {}
        for path in sorted(self.folder.glob("*.safetensors")) if self.processes.is_main_process else ():
            with as_usage_error(f"{path} is damaged; delete it, and its texts are labelled again", SafetensorError):
                known |= load(path.read_bytes())
        return broadcast(migrated_labels(known, len(self.teacher.names), _STATES))

    def cached_precision(self) -> str | None:
        """Return the reduced precision in which an earlier run has labelled, if one has."""
        return broadcast(next((path.parent.name for path in sorted(self.folder.glob("*/*.safetensors"))), None))

    def switch_to(self, teacher: Labeller) -> None:
        """From here on, label with the same teacher in another precision. The float32 outputs so far stay in use."""
        self.teacher = teacher
        if teacher.precision != "float32":
            self.folder /= teacher.precision
            self._known = self._read() | self._known

    def include_states(self, sample: Sequence[Example]) -> None:
        """Have the teacher add its hidden states. The axes are part of each text's hash, so that no run mixes two."""
        if _AXES not in self._known:
            found = [each.states for each in self.teacher.with_states(sample, None) if each.states is not None]
            if not found:  # all texts are read in several chunks
                return
            states = torch.vstack(found)
            self._store({_AXES: broadcast(principal_axes(states[states[:, 0] != NO_TOKEN]))})
        self.teacher.axes = self._known[_AXES]
        self._salt = blake2b(self._known[_AXES].numpy().tobytes()).digest()

    def _key(self, example: Example) -> str:
        content = ascii(self.teacher.text_for_key(example)).encode()
        return blake2b(content, digest_size=12, key=self._salt).hexdigest()

    def _store(self, found: dict[str, Tensor]) -> None:
        if not all(map(torch.all, map(torch.isfinite, found.values()))):
            raise UsageError("the teacher's outputs are not finite, so its weights are damaged")
        self._known |= found
        if self.processes.is_main_process:
            advice = "; free some space, or choose another --cache_dir"
            replace_file(self.folder / f"{next(iter(found))}.safetensors", save(found), advice)

    def has(self, examples: Sequence[Example]) -> bool:
        return all(self._key(example) in self._known for example in examples)

    def __call__(self, examples: Sequence[Example]) -> list[Outputs]:
        """Return the teacher's outputs. Every process must call this, and labels its share of the new texts."""
        keys = list(map(self._key, examples))
        if new := [*{key: each for key, each in zip(keys, examples, strict=True) if key not in self._known}.items()]:
            own = dict(new[self.processes.process_index :: self.processes.num_processes])
            tensors = []
            for key, outputs in zip(own, self.teacher.outputs(list(own.values())) if own else [], strict=True):
                tensors.append((key, outputs.logits.clone()))
                if outputs.states is not None:
                    tensors.append((key + _STATES, outputs.states.clone()))
            self._store(dict(gather_object(tensors)))
        return [Outputs(self._known[key], self._known.get(key + _STATES)) for key in keys]

    def logits(self, examples: Sequence[Example]) -> list[Tensor]:
        return [each.logits for each in self(examples)]
