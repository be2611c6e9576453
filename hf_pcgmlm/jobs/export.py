"""A stock `bert` directory from one of ours: what `pcgmlm export` runs."""

import shutil
from pathlib import Path

from ..atomic import model_directory
from ..model.architectures import architecture_of
from ..model.bert.checkpoint import EXPORTED_AS, stock_config, write_weights
from ..model.loading import has_tokenizer, open_config, open_model, open_tokenizer
from ..paths import Source
from ..reports.cards import CURVE


def export(model: Source, directory: Source, *, overwrite: bool = False) -> str:
    """Write a masked LM, an encoder or a classifier so that it needs nothing of ours. Returns its stock class."""
    target = Path(directory)
    if target.exists() and (not target.is_dir() or (any(target.iterdir()) and not overwrite)):
        raise ValueError(f"{target} exists and is not an empty folder; choose another, or pass --overwrite")
    config = open_config(model)
    architecture = (config.architectures or ["BertModel"])[0]
    kind = next((kind for ending, kind in EXPORTED_AS.items() if architecture.endswith(ending)), None)
    if kind is None:
        raise ValueError(f"{model} is a {architecture}; export takes BERT masked LMs, encoders and classifiers")
    network = open_model(model, kind, config, new_head=kind is EXPORTED_AS["BertModel"], dtype="auto")
    if network.fresh_tensors:
        network.pooler = None  # never trained, so it is not passed off as part of the model
    stock = stock_config(network.config)
    stock.architectures = [kind.__name__.removeprefix("PCG")]
    tokenizer = open_tokenizer(model) if has_tokenizer(model) else None
    with model_directory(target) as staged:
        write_weights(network, stock, staged)
        if tokenizer is not None:
            tokenizer.save_pretrained(staged)
        if (card := Path(model, "README.md")).is_file():
            ours = architecture_of(network.config)
            line = ours.import_line if ours else ""
            (staged / card.name).write_bytes(card.read_bytes().replace(line.encode(), b""))
        if (curve := Path(model, CURVE)).is_file():
            shutil.copyfile(curve, staged / CURVE)
    return stock.architectures[0]
