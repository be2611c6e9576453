"""Adapt a public encoder to abstracts, replaying general text, and show what it gained and what it forgot.

python examples/adapt_to_pubmed.py google/bert_uncased_L-2_H-128_A-2 ABSTRACTS ABSTRACTS_TEST GENERAL GENERAL_TEST
"""

import sys

from hf_pcgmlm import evaluate_mlm, pretrain

name, domain, domain_test, general, general_test = sys.argv[1:]
result = pretrain(
    model_name_or_path=name,
    train_file=[domain, general],
    train_weights=[0.8, 0.2],
    validation_file=[domain_test, general_test],
    max_eval_samples=256,
    num_train_epochs=1,
    eval_strategy="no",
    output_dir="pubmed",
)
for file, scores in result["by_file"].items():
    print(f"loss {scores['before']['loss']:.3f} before, {scores['after']['loss']:.3f} after, on {file}")
change = evaluate_mlm("pubmed", domain_test, baseline=name)["comparison"]
print(f"with 95% confidence, the loss on the abstracts changed by {change['low']:.3f} to {change['high']:.3f} nats")
