import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import SMALL, assert_close, make_batch, scramble, small_model
from scipy.stats import chisquare, mannwhitneyu

from hf_pcgmlm import PCGBertForTokenClassification, PCGElectraForPreTraining
from hf_pcgmlm.model.bert.electra import sample, uniforms
from hf_pcgmlm.training.objectives import ElectraSums


@pytest.fixture
def model():
    return scramble(small_model(PCGElectraForPreTraining, generator_size=0.5)).double().eval()


def test_the_loss_and_gradients_are_those_of_the_upstream_generator_and_discriminator(model):
    small = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    generator = transformers.ElectraForMaskedLM(
        transformers.ElectraConfig(**{**SMALL, **small}, embedding_size=32)
    ).double()
    discriminator = transformers.ElectraForPreTraining(transformers.ElectraConfig(**SMALL, embedding_size=32)).double()
    head = model.generator.predictions
    for theirs, ours in [
        (discriminator.electra, model.bert),
        (discriminator.discriminator_predictions, model.discriminator_predictions),
        (generator.electra.embeddings_project, model.generator.embeddings_project),
        (generator.electra.encoder, model.generator.encoder),
        (generator.generator_predictions, head.transform),
        (generator.generator_lm_head, head.decoder),
    ]:
        theirs.load_state_dict(ours.state_dict())
    generator.electra.embeddings = discriminator.electra.embeddings
    generator.generator_lm_head.weight = discriminator.get_input_embeddings().weight

    batch = make_batch()
    output, selected, real = model(**batch), batch["labels"] != -100, batch["attention_mask"] != 0
    assert torch.equal(output.corrupted_ids[~selected], batch["input_ids"][~selected])
    replaced = selected & (output.corrupted_ids != batch["labels"])
    logits = discriminator(output.corrupted_ids, batch["attention_mask"], batch["token_type_ids"]).logits
    expected = generator(**batch).loss + 50 * F.binary_cross_entropy_with_logits(logits[real], replaced[real].double())
    assert_close(output.loss, expected)
    (output.loss + expected).backward()
    assert_close(model.get_input_embeddings().weight.grad, discriminator.get_input_embeddings().weight.grad)
    assert_close(head.bias.grad, generator.generator_lm_head.bias.grad)


def test_a_sample_equal_to_the_original_counts_as_original(model):
    batch = make_batch()
    batch["labels"][0][batch["labels"][0] != -100] = 7
    model.generator.predictions.bias.data[7] = 100
    output = model(**batch)
    assert (
        torch.equal(output.replaced, (batch["labels"] != -100) & (batch["labels"] != 7))
        and not output.replaced[0].any()
    )


def test_samples_follow_the_softmax_and_the_seed_but_not_torch():
    chances, ids = torch.tensor([0.5, 0.0, 0.3, 0.2]), torch.arange(20_000).view(200, 100)

    def sampled(seed):
        return sample(
            chances.log().expand(20_000, 4), torch.tensor(uniforms(*[ids.numpy()] * 2, np.ones(ids.shape), seed))
        )

    drawn = sampled(1)
    counts = drawn.bincount()
    assert counts[1] == 0 and chisquare(counts[[0, 2, 3]], [10_000, 6_000, 4_000]).pvalue > 1e-3
    assert torch.equal(drawn, sampled(1)) and not torch.equal(drawn, sampled(2))


def test_without_labels_every_parameter_still_gets_a_finite_gradient(model):
    model.train()(**{**make_batch(), "labels": torch.full((4, 14), -100)}).loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_the_saved_model_reopens_whole_and_as_an_encoder(model, tmp_path):
    model.save_pretrained(tmp_path)
    assert PCGElectraForPreTraining.from_pretrained(tmp_path)(**make_batch()).loss == model(**make_batch()).loss
    tagger, report = PCGBertForTokenClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert set(report["missing_keys"]) == {"classifier.weight", "classifier.bias"} and not report["unexpected_keys"]
    assert_close(tagger.bert.state_dict(), model.bert.state_dict(), 0)


def test_the_auc_equals_the_rank_statistic():
    rng = np.random.default_rng(0)
    truth = rng.random(5000) < 0.15
    scores, sums = rng.normal(size=5000) + truth - 2, ElectraSums()
    sums.add_discriminator_logits(torch.tensor(scores), torch.tensor(truth))
    expected = mannwhitneyu(scores[truth], scores[~truth]).statistic / truth.sum() / (~truth).sum()
    assert sums.report()["discriminator_auc"] == pytest.approx(expected, abs=1e-4)
