"""An import hook that finds the classes in the pickles of earlier releases."""

from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# A pickle names each class by the module that held it when the pickle was written.
MOVED_MODULES = {
    "commands.run": "commands.common",
    "commands.run.result": "commands.common.result",
    "data.collator": "data.collators.mlm",
    "data.seeding": "data.collators.seeding",
    "data.span_collator": "data.collators.t5",
    "data.vocabulary": "data.tokenizing.vocabulary",
    "model.bert.reading_heads": "model.bert.models",
    "model.classifiers": "model.bert.models",
    "model.config": "model.bert.config",
    "model.electra": "model.bert.electra",
    "model.encoder": "model.bert.layers",
    "model.layers": "model.bert.layers",
    "model.names": "model.io.tensor_names",
    "model.plain": "model.bert.plain",
    "model.pretrained": "model.bert.models",
}
_PREFIX = f"{__package__}."


class MovedModules:
    """Import an old module path as an empty module that forwards attribute lookups to the new one."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        moved = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MOVED_MODULES
        return ModuleSpec(name, self, is_package=True) if moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python create the module."""

    def exec_module(self, module: ModuleType) -> None:
        current = import_module(_PREFIX + MOVED_MODULES[module.__name__.removeprefix(_PREFIX)])
        vars(module)["__getattr__"] = lambda name: getattr(current, name)
