"""One run, however it is split."""

import math

import numpy as np
import oracle
import pytest
import torch
import transformers
from helpers import MASK, SPECIALS, VOCAB, assert_close, launcher, make_tokenizer, run_python, small_model, twins
from runs import DROPOUT, EXAMPLES, SCENARIOS, make_trainer, outcome, scenario, subclass_outcome
from runs import __file__ as SCRIPT

from hf_pcgmlm import PCGMLMCollator, speed_up


def expected_masks(epoch, p=0.3):
    generators = (oracle.Pcg(oracle.key(42, epoch, *row["input_ids"], row["mask_key"])) for row in EXAMPLES)
    return [
        oracle.mask_row(r["input_ids"], SPECIALS, g, MASK, VOCAB, mlm_probability=p)
        for r, g in zip(EXAMPLES, generators, strict=True)
    ]


def assert_same_run(got, expected):
    assert got["losses"] == pytest.approx(expected["losses"], abs=1e-5, rel=1e-6)
    assert_close(got["weights"], expected["weights"], 1e-5)
    assert got["metrics"]["eval_tokens"] == expected["metrics"]["eval_tokens"]
    assert got["metrics"]["eval_loss"] == pytest.approx(expected["metrics"]["eval_loss"], abs=1e-6, rel=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["map", "stream"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dataloader_num_workers": 2},
        {"dataloader_num_workers": 2, "dataloader_persistent_workers": True, "eval_strategy": "steps", "eval_steps": 1},
        {"per_device_train_batch_size": 3, "max_steps": 18},
        {"data_seed": 7},
        {"tok": make_tokenizer(padding_side="left"), "masking": {"pad_to_multiple_of": 16}},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_examples_mask_depends_on_the_epoch_alone(tmp_path, data, options):
    masks = outcome(make_trainer(tmp_path, data=data, **options))["masks"]
    assert sorted(masks[:27]) == sorted(expected_masks(0)) != sorted(masks[27:]) == sorted(expected_masks(1))


def test_each_epoch_has_an_order_of_its_own_which_stored_checkpoints_rely_on(tmp_path):
    expected = []
    for epoch in (0, 1):
        masks, rng = expected_masks(epoch), oracle.Pcg(oracle.mix64((oracle.key(42, epoch) + 3 * oracle.G) % 2**64), 3)
        for i in range(26, 0, -1):
            j = rng.below(i + 1)
            masks[i], masks[j] = masks[j], masks[i]
        expected += masks
    assert outcome(make_trainer(tmp_path))["masks"] == expected


def test_the_schedule_gives_each_step_its_mask_rate_whatever_the_workers_prefetch(tmp_path):
    trainer = make_trainer(tmp_path, data="stream", masking={"final_mlm_probability": 0.9}, dataloader_num_workers=2)
    rates = [0.3 * (1 - step / 7) + 0.9 * (step / 7) for step in range(8)]
    expected = [m for step, p in enumerate(rates) for m in expected_masks(step // 4, p)[step % 4 * 8 :][:8]]
    assert outcome(trainer)["masks"] == expected


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_python(*launcher(), SCRIPT, "ranks", folder)
    return [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.slow
@pytest.mark.distributed
def test_one_batch_accumulation_and_two_processes_agree(tmp_path, two_ranks, name):
    whole = outcome(scenario(name, tmp_path))
    assert all(map(math.isfinite, whole["losses"])) and len(whole["losses"]) == 8
    for rank in two_ranks:
        assert_same_run(rank[name], whole)
    assert sorted(two_ranks[0][name]["masks"] + two_ranks[1][name]["masks"]) == sorted(whole["masks"])
    assert_same_run(
        outcome(scenario(name, tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=2)), whole
    )


@pytest.mark.slow
@pytest.mark.distributed
def test_the_users_loss_and_metric_agree_on_one_process_and_two(tmp_path, two_ranks):
    whole = subclass_outcome(tmp_path)
    for rank in two_ranks:
        assert_close(rank["subclass"]["weights"], whole["weights"], 1e-5)
        for name in ("eval_sum", "eval_mlm_loss", "eval_tokens"):
            assert rank["subclass"]["metrics"][name] == pytest.approx(whole["metrics"][name], rel=1e-5)


@pytest.mark.slow
@pytest.mark.distributed
def test_a_signal_to_one_rank_saves_on_all_and_the_resume_is_exact(two_ranks):
    for rank in two_ranks:
        assert rank["stopped"] == (143, 5)
        assert_close(rank["resumed"]["weights"], rank["whole"]["weights"], 0)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["map", "sparse"])
@pytest.mark.parametrize("prepare", [lambda model: model, speed_up], ids=["upstream", "speed_up"])
def test_a_transformers_model_accumulates_like_pcg_bert_in_one_batch(tmp_path, prepare, data):
    ours, upstream = twins(dtype=torch.float32)
    split = make_trainer(
        tmp_path, prepare(upstream), data, per_device_train_batch_size=4, gradient_accumulation_steps=2
    )
    assert_same_run(outcome(split), outcome(make_trainer(tmp_path, ours, data)))


def test_label_smoothing_and_a_custom_loss_accumulate_rightly(tmp_path):
    def smoothed(outputs, labels, num_items_in_batch):
        flat = outputs.logits.flatten(0, 1), labels.flatten()
        return torch.nn.functional.cross_entropy(*flat, label_smoothing=0.1, reduction="sum") / num_items_in_batch

    split = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    custom = outcome(make_trainer(tmp_path, trainer={"compute_loss_func": smoothed}))
    custom["metrics"]["eval_loss"] = custom["metrics"]["eval_mlm_loss"]
    assert_same_run(outcome(make_trainer(tmp_path, label_smoothing_factor=0.1, **split)), custom)


@pytest.mark.parametrize("batch_size", [1, 8, 64])
@pytest.mark.parametrize("which", [0, 1], ids=["ours", "upstream"])
def test_evaluation_is_the_mean_over_fixed_masks(tmp_path, batch_size, which):
    models, counts = twins(dtype=torch.float32), np.arange(VOCAB)
    labelled = []
    for shown, labels in expected_masks(2**64 - 1):
        scores = models[1](torch.tensor([shown])).logits[0].double().log_softmax(-1)
        labelled += [
            (-scores[t, y].item(), scores[t].argmax() == y, shown[t] == MASK, y) for t, y in enumerate(labels) if y >= 0
        ]
    losses, hits, masked, answers = map(np.array, zip(*labelled, strict=True))
    trainer = make_trainer(
        tmp_path, models[which], trainer={"token_counts": counts}, per_device_eval_batch_size=batch_size
    )
    metrics = trainer.evaluate()
    expected = {
        "eval_tokens": len(losses),
        "eval_loss": losses.mean(),
        "eval_accuracy": hits.mean(),
        "eval_blank_loss": losses[masked].mean(),
        "eval_unigram_loss": -np.log((answers[masked] + 1) / (counts + 1).sum()).mean(),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert metrics["eval_perplexity"] == pytest.approx(math.exp(losses.mean()))
    assert trainer.evaluate()["eval_loss"] == metrics["eval_loss"]


def test_evaluation_runs_a_transformers_decoder_on_labelled_positions_only(tmp_path):
    upstream, sizes = twins(dtype=torch.float32)[1], []
    upstream.get_output_embeddings().register_forward_hook(lambda _, __, logits: sizes.append(logits.numel() // VOCAB))
    assert make_trainer(tmp_path, upstream).evaluate()["eval_tokens"] == sum(sizes)


def test_compute_metrics_and_predict_see_the_same_masks(tmp_path):
    def accuracy(result):
        return {"own": (result.predictions.argmax(-1) == result.label_ids)[result.label_ids != -100].mean()}

    trainer = make_trainer(tmp_path, trainer={"compute_metrics": accuracy}, learning_rate=1.0)
    metrics = outcome(trainer)["metrics"]
    assert metrics["eval_own"] == metrics["eval_accuracy"] == trainer.predict(EXAMPLES).metrics["test_own"] > 0


def test_evaluating_on_the_way_does_not_change_the_run(tmp_path):
    runs = (
        make_trainer(tmp_path, small_model(hidden_dropout_prob=0.1), eval_strategy=when) for when in ("no", "steps")
    )
    assert_close(*(outcome(trainer)["weights"] for trainer in runs), 0)


def test_measure_gives_the_figures_of_evaluate_and_leaves_the_run_alone(tmp_path):
    plain, measuring = (make_trainer(tmp_path, twins(dtype=torch.float32, **DROPOUT)[1], bf16=True) for _ in range(2))
    state = torch.get_rng_state()
    measuring.measure(EXAMPLES)
    assert measuring.state.log_history == [] and "forward" not in vars(measuring.model)
    assert torch.equal(torch.get_rng_state(), state)
    found = outcome(measuring)
    torch.set_rng_state(state)
    assert_close(found["weights"], outcome(plain)["weights"], 0)
    assert {f"eval_{name}": value for name, value in measuring.measure(EXAMPLES).items()}.items() < found[
        "metrics"
    ].items()


def test_whole_words_need_no_column_under_a_plain_trainer(tmp_path, tok):
    examples = [{"input_ids": [2, 5, 95, 96, 3], "word_ids": [None, 0, 0, 0, None]}] * 16
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    trainer = transformers.Trainer(
        small_model(), args, PCGMLMCollator(tok, whole_word_mask=True, mlm_probability=0.5), examples
    )
    assert {int(n) for batch in trainer.get_train_dataloader() for n in (batch["labels"] != -100).sum(1)} == {0, 3}


def test_a_setting_that_would_break_the_promise_is_refused(tmp_path):
    with pytest.raises(ValueError, match="split_batches"):
        make_trainer(tmp_path, accelerator_config={"split_batches": True})
