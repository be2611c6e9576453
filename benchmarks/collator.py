"""Each recipe beside the stock collator, on 32 rows as a tokenizer gives them: dicts of lists."""

from argparse import Namespace
from statistics import median

from transformers import DataCollatorForLanguageModeling

from hf_pcgmlm import PCGMLMCollator, PCGSpanCorruptionCollator

from .common import BERT, Table, full_rows, interleaved, tokenizer

ROBERTA, T5 = "FacebookAI/roberta-base", "google-t5/t5-small"
CASES = [
    ("tokens", 128, BERT, {}),
    ("tokens, rows as bare lists", 128, BERT, {}),
    ("tokens", 512, BERT, {}),
    ("tokens, rows as bare lists", 512, BERT, {}),
    ("whole words", 512, BERT, {"whole_word_mask": True}),
    ("whole words, RoBERTa's tokenizer", 512, ROBERTA, {"whole_word_mask": True}),
    ("spans", 512, BERT, {"span_mask": True}),
    ("exact count, at most 76", 512, BERT, {"exact_count": True, "max_predictions": 76}),
    ("static", 512, BERT, {"static": True}),
    ("40%, 100/0/0", 512, BERT, {"mlm_probability": 0.4, "mask_replace_prob": 1, "random_replace_prob": 0}),
    ("schedule", 512, BERT, {"final_mlm_probability": 0.3}),
    ("T5", 512, T5, {}),
]


def run(options: Namespace) -> Table:
    yield ["recipe", "row length", "stock, ms", "stream mode", "keyed mode"]
    for label, length, name, recipe in CASES:
        tok = tokenizer(name)
        peer = tokenizer(ROBERTA if name == T5 else name)  # T5's has no mask token; RoBERTa's gives the same columns
        rows: list = full_rows(options.data / "wikitext2-valid.txt", length, name)[:32]
        if "bare" not in label:
            types = "token_type_ids" in tok.model_input_names
            rows = [
                {
                    "input_ids": row,
                    "attention_mask": [1] * length,
                    **({"token_type_ids": [0] * length} if types else {}),
                }
                for row in rows
            ]
        stream, keyed = ((PCGSpanCorruptionCollator if name == T5 else PCGMLMCollator)(tok, **recipe) for _ in range(2))
        keyed.set_epoch(1)
        if label == "schedule":
            stream.set_progress(0.5)
            keyed.set_progress(0.5)
        stock = DataCollatorForLanguageModeling(peer)
        # Each mode runs right after stock, which leaves the processor's caches cold, as a training step would.
        contenders = {"stock": stock, "stream": stream, "stock again": stock, "keyed": keyed}
        seconds = {name: median(times) for name, times in interleaved(contenders, [rows] * 200, warm_up=5).items()}
        ratios = seconds["stock"] / seconds["stream"], seconds["stock again"] / seconds["keyed"]
        yield [label, str(length), f"{seconds['stock'] * 1e3:.1f}", *(f"{ratio:.1f}x" for ratio in ratios)]
