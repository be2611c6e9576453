"""Adapt an encoder to a domain's text, then train a classifier on it.

python examples/adapt_then_classify.py MODEL TEXT_FILE LABELLED_FILE
"""

import sys

from transformers import pipeline

from hf_pcgmlm import finetune, pretrain

name, text_file, labelled_file = sys.argv[1:]
pretrain(model_name_or_path=name, train_file=text_file, whole_word_mask=True, num_train_epochs=1, output_dir="domain")
result = finetune("domain", train_file=labelled_file, validation_split_percentage=10, output_dir="classifier")
print(f"validation accuracy {result['eval_accuracy']:.1%} over the labels {result['labels']}")
print(pipeline("text-classification", "classifier")("A sentence to classify."))
