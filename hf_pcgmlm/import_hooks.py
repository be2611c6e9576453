"""Two import hooks: one finds the classes in earlier releases' pickles, and one registers the Auto classes."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# A pickle names each class by the module that held it when the pickle was written.
MOVED_MODULES = {
    "data.collator": "data.collators.mlm",
    "data.seeding": "data.collators.seeding",
    "data.span_collator": "data.collators.t5",
    "data.vocabulary": "data.tokenizing.vocabulary",
    "jobs": "commands",
    "jobs.plan": "training.arguments",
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


class _MovedModules:
    """Import an old module path as an empty module that forwards attribute lookups to the new one."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        moved = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MOVED_MODULES
        return ModuleSpec(name, self, is_package=True) if moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python create the module."""

    def exec_module(self, module: ModuleType) -> None:
        current = import_module(_PREFIX + MOVED_MODULES[module.__name__.removeprefix(_PREFIX)])
        vars(module)["__getattr__"] = lambda name: getattr(current, name)


class _RegisterWithTransformers:
    """Register the Auto classes as soon as transformers is imported, so that `pcgmlm --help` needs no torch."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "transformers":
            return None
        specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            exec_module = spec.loader.exec_module

            def exec_and_register(module: ModuleType) -> None:
                exec_module(module)
                import_module(f"{_PREFIX}model.architectures")

            spec.loader.exec_module = exec_and_register  # type: ignore[method-assign]
        return spec


def install() -> None:
    sys.meta_path.insert(0, _MovedModules())
    if "transformers" in sys.modules:
        import_module(f"{_PREFIX}model.architectures")
    else:
        sys.meta_path.insert(0, _RegisterWithTransformers())
