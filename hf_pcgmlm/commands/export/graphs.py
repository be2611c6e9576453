"""Writing ONNX graphs, which the exporter and the quantizer share."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 2_000_000_000  # protobuf's limit is 2 GiB


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter and the quantizer warn of their own internals. The check that follows them tells what matters."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def save_graph(model: Any, path: Path) -> None:
    """Save an `onnx_ir` model. Weights that do not fit go to a second file, under the name that Optimum looks for."""
    import onnx_ir

    path.parent.mkdir(exist_ok=True)
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    onnx_ir.save(model, path, external_data=f"{path.name}_data" if size > MAX_FILE_BYTES else None)
