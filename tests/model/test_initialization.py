import random
from pathlib import Path

import pytest
import torch
import transformers
from helpers import SMALL, assert_close, make_batch, small_model
from safetensors.torch import load_file

from hf_pcgmlm import PCGBertConfig, PCGBertForMaskedLM, PCGElectraForPreTraining, init_neighbours

IDS = torch.randint(5, 120, (2, 128), generator=torch.Generator().manual_seed(0))


def favourite_offsets(weights):
    """For each head of (B, heads, T, T), the distance that gets most of its attention, and that share."""
    shares = torch.stack([weights.diagonal(d, 2, 3).sum((0, 2)) for d in range(-127, 128)]) / weights[:, 0].sum()
    return (shares.argmax(0) - 127).tolist(), shares.amax(0).min()


@pytest.mark.parametrize(("width", "heads", "layers"), [(128, 2, 2), (256, 4, 4), (96, 6, 1), (768, 12, 3)])
def test_in_transformers_model_each_head_starts_on_its_neighbour_but_half_of_the_last_layers(width, heads, layers):
    shape = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers, "vocab_size": 120}
    torch.manual_seed(0)
    config = transformers.BertConfig(**shape, intermediate_size=4 * width, attn_implementation="eager")
    *inner, last = init_neighbours(transformers.BertForMaskedLM(config)).eval()(IDS, output_attentions=True).attentions
    for weights in (*inner, last[:, : heads // 2]):
        offsets, share = favourite_offsets(weights)
        assert offsets == ([1, -1, 2, -2] * 3)[: weights.shape[1]] and share > 0.3
    assert last[:, heads // 2 :].max() < 0.2


def test_electras_generator_starts_on_neighbours_too():
    config = PCGBertConfig(120, 128, 2, 2, 512, initializer_range=0.059, init_seed=0)
    model, found = init_neighbours(PCGElectraForPreTraining(config)).eval(), []
    for layer in model.generator.encoder.layer:
        layer.register_forward_pre_hook(lambda _, given: (given[0], given[1], False, True, given[4]))
        layer.register_forward_hook(lambda _, __, output: found.append(favourite_offsets(output[1])))
    model(IDS, labels=IDS)
    assert [offsets for offsets, _ in found] == [[1], [-1]] and min(share for _, share in found) > 0.3


@pytest.mark.parametrize(("width", "heads"), [(2, 2), (4, 1), (8, 4), (30, 2)])
def test_the_narrowest_models_take_it(width, heads):
    for kind in (PCGBertForMaskedLM, PCGElectraForPreTraining):
        model = init_neighbours(small_model(kind, hidden_size=width, num_attention_heads=heads))
        assert model(**make_batch()).loss.isfinite()


def test_another_architecture_is_refused(cli, quick):
    with pytest.raises(TypeError, match="RobertaModel"):
        init_neighbours(transformers.RobertaModel(transformers.RobertaConfig(**SMALL)))
    assert "--init normal" in cli.error(*quick, "--model_type", "roberta", "--init", "neighbours")
    assert "init cannot be set" in cli.error(*quick, "--model_name_or_path", "x", "--init", "normal")


def test_the_command_starts_where_a_script_does_and_transformers_opens_the_result(cli, quick):
    for init, start in {"normal": lambda model: model, "neighbours": init_neighbours}.items():
        cli.text(*quick, "--model_type", "bert", "--init", init, "--learning_rate", 0, "--output_dir", init)
        transformers.set_seed(42)
        expected = dict(start(PCGBertForMaskedLM(PCGBertConfig.from_pretrained(init))).named_parameters())
        assert_close(load_file(f"{init}/model.safetensors"), expected, 0)
    cli.text(*quick, "--model_type", "bert")
    ours, upstream = (kind.from_pretrained("ckpt") for kind in (PCGBertForMaskedLM, transformers.BertForMaskedLM))
    assert_close(ours(IDS[:, :16] % 50).logits, upstream(IDS[:, :16] % 50).logits, 1e-5)


@pytest.mark.slow
@pytest.mark.extended
def test_on_128_tokens_the_default_init_learns_from_context_and_a_run_that_does_not_says_so(cli):
    """Each of 40 words has two that may follow it, so a neighbour is worth about 3 nats, and the counts nothing."""
    rng, words = random.Random(0), [0]
    while len(words) < 60_000:
        words.append((3 * words[-1] + rng.choice((1, 8))) % 40)
    lines = (" ".join(f"w{word}" for word in words[at : at + 500]) for at in range(0, len(words), 500))
    Path("chain.txt").write_text("\n".join(lines))
    command = ["train", "--train_file", "chain.txt", "--max_steps", 120, "--per_device_train_batch_size", 8]

    result = cli.json(*command)
    assert result["train_rows"] == -(-result["train_tokens"] // 126)
    assert result["eval_unigram_loss"] - result["eval_blank_loss"] > 2
    assert not result["learning_warnings"] and "hardly" not in Path("ckpt/README.md").read_text()

    said = cli.text(*command, "--init", "normal", "--output_dir", "normal")
    for text in (said, Path("normal/README.md").read_text()):
        assert "has hardly used context" in text and "--init neighbours" in text
