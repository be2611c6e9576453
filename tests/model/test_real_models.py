"""Published weights give published or transformers' answers."""

import pytest
import transformers
from helpers import hub_tokenizer

import hf_pcgmlm as pcg

pytestmark = pytest.mark.hub
UNCASED = "google-bert/bert-base-uncased"


@pytest.mark.parametrize(
    ("task", "name", "kind", "text"),
    [
        ("fill-mask", UNCASED, pcg.PCGBertForMaskedLM, "The capital of France is [MASK]."),
        (
            "token-classification",
            "dslim/bert-base-NER",
            pcg.PCGBertForTokenClassification,
            "Wolfgang left Berlin for Siemens.",
        ),
        (
            "text-classification",
            "cross-encoder/ms-marco-MiniLM-L6-v2",
            pcg.PCGBertForSequenceClassification,
            [
                {"text": "How big is Berlin?", "text_pair": pair}
                for pair in ("Berlin has 3.5 million people.", "It rains.")
            ],
        ),
    ],
)
def test_a_pipeline_gives_transformers_answers(task, name, kind, text):
    options = {"function_to_apply": "none", "batch_size": 2} if task == "text-classification" else {}
    got, expected = (
        transformers.pipeline(task, model, tokenizer=hub_tokenizer(name))(text, **options)
        for model in (kind.from_pretrained(name), name)
    )
    assert len(expected) > 1 and got == [
        {**answer, "score": pytest.approx(answer["score"], abs=1e-4)} for answer in expected
    ]


@pytest.mark.parametrize(
    ("name", "text", "flags", "published"),
    [
        ("google-bert/bert-base-cased", "Hello world!", [], -12.411025),  # mlm-scoring's README
        (UNCASED, "The keys to the cabinet are on the table.", [], -13.962686),  # minicons' README
        (UNCASED, "The traveler lost the souvenir.", ["--within_word"], -32.779836),  # minicons' README
    ],
)
def test_published_pseudo_log_likelihoods(cli, name, text, flags, published):
    assert cli.json("score", name, text, *flags)["scores"][0]["score"] == pytest.approx(published, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "objective", "kind"),
    [(UNCASED, "mlm", "bert"), ("FacebookAI/roberta-base", "mlm", "roberta"), ("google-t5/t5-small", "t5", "t5")],
)
@pytest.mark.slow
def test_training_goes_on_from_real_weights(cli, name, objective, kind):
    flags = "--max_steps 2 --max_seq_length 48 --per_device_train_batch_size 2"
    flags += " --max_eval_samples 8 --save_strategy no --eval_strategy no"
    result = cli.json("train", "--model_name_or_path", name, "--objective", objective, *flags.split())
    assert result["eval_loss"] < 6  # fresh weights give over 10
    assert transformers.AutoConfig.from_pretrained("ckpt").model_type == kind
