"""Training or inspecting a tokenizer on some text: what `pcgmlm tokenizer` runs."""

from collections.abc import Iterator
from pathlib import Path
from typing import NotRequired, TypedDict

from ..calls import Data, as_data, as_options, restoring_process_state
from ..data.corpus.packing import passages
from ..data.corpus.prepare import tokenizer_for
from ..data.tokenizing.encoder import Sampler, TextEncoder, loss_warnings, measure
from ..errors import UsageError
from ..model.checkpoint import Checkpoint
from ..options.defaults import SIZES
from ..options.pretraining import InspectTokenizerOptions
from ..pretraining.data import tokenizer_spec
from ..readers.documents import Document, ReadCounts, read_documents
from ..readers.sources import file_parts
from ..utils.atomic import check_unused, model_directory
from ..utils.paths import Paths

_LAST = "tokenizer_config.json"


class TokenizerReport(TypedDict):
    documents: int
    skipped: dict[str, int]
    vocab_size: int
    tokens_a_word: float
    characters_a_token: float
    lost_share: float
    sample: dict[str, str | list[str]]
    warnings: list[str]
    output_dir: NotRequired[str]


@restoring_process_state()
def inspect_tokenizer(files: Paths | Data, **options: object) -> TokenizerReport:
    """Train or load a tokenizer, and measure how well it fits a text. Runs `pcgmlm tokenizer`.

    Args:
        files: files, folders or globs of text, or text in memory.
        **options: the command's flags. Without `tokenizer_name`, a tokenizer is trained on the text, and `output_dir`
            saves it.

    Returns:
        A dict with the vocabulary size, tokens per word, the share of characters lost, a sample, and any warnings.

    Examples:
        >>> inspect_tokenizer("corpus.txt", tokenizer_type="bpe", output_dir="tokenizer")["lost_share"]
    """
    settings = InspectTokenizerOptions.of(as_options(options))
    read, output_dir = settings.read, settings.output_dir
    if output_dir:
        check_unused(Path(output_dir).expanduser(), "choose another --output_dir", _LAST)
    parts, tally = file_parts(as_data(files), read), ReadCounts()

    def text(counted: ReadCounts | None = None) -> Iterator[Document]:
        return passages(read_documents(parts, read.text_column, counted or ReadCounts()))

    sampler = Sampler(sum(map(len, text(tally))))
    if settings.tokenizer_name:
        tokenizer = Checkpoint.open(settings.tokenizer_name).tokenizer
    else:
        tokenizer = tokenizer_for(text(), sampler.total, tokenizer_spec(settings, SIZES["tiny"].vocab_size))
    if not sum(1 for _ in sampler.watch(text())) or not (texts := sampler.texts):
        raise UsageError("the data holds token ids, and this needs text")
    encoder, found = TextEncoder(tokenizer), measure(tokenizer, texts)
    tokens, shown = sum(map(len, encoder.encode(list(texts)))), texts[0][:120]
    report: TokenizerReport = {
        "documents": tally.documents,
        "skipped": dict(+tally.skipped),
        "vocab_size": len(tokenizer),
        "tokens_a_word": tokens / sum(len(each.split()) for each in texts),
        "characters_a_token": sampler.taken / max(1, tokens),
        "lost_share": found["lost_share"],
        "sample": {"text": shown, "tokens": tokenizer.convert_ids_to_tokens(encoder.encode([shown])[0])},
        "warnings": loss_warnings(found, not settings.tokenizer_name),
    }
    if output_dir:
        with model_directory(output_dir, _LAST) as staged:
            tokenizer.save_pretrained(staged)
        report["output_dir"] = output_dir
    return report
