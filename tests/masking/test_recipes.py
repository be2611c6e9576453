import itertools
import json
import os
import shutil
import subprocess

import numpy as np
import oracle
import pytest
from helpers import MASK, ROOT, SPECIALS, VOCAB, make_rows, make_t5_tokenizer, make_tokenizer, real_rows, word_numbers
from hypothesis import given
from hypothesis import strategies as st
from make_vectors import PATH, RECIPES, vectors

from hf_pcgmlm import PCGMLMCollator, PCGSpanCorruptionCollator

T5 = make_t5_tokenizer()
SENTINELS = range(VOCAB, VOCAB + 20)
any_rows = st.lists(st.lists(st.integers(1, VOCAB - 1), max_size=30), min_size=1, max_size=4)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@given(rows=any_rows, seed=st.integers(0, 2**64 - 1), p=st.sampled_from([0, 0.15, 0.5, 0.9, 1]))
def test_a_recipe_equals_its_plain_loop_and_keeps_its_properties(tok, recipe, rows, seed, p):
    recipe, rng = {**recipe, "mlm_probability": p}, oracle.Pcg(seed)
    batch = PCGMLMCollator(tok, seed=seed, pad_to_multiple_of=8, **recipe)(rows)
    for row, shown, labels in zip(rows, real_rows(batch), real_rows(batch, "labels"), strict=True):
        assert (shown, labels) == oracle.mask_row(row, SPECIALS, rng, MASK, VOCAB, word_numbers(row), **recipe)
        assert not SPECIALS & set(labels)
        assert [s if label == -100 else label for s, label in zip(shown, labels, strict=True)] == row
        selected = sum(label != -100 for label in labels)
        assert selected <= recipe.get("max_predictions", selected)
        if recipe.get("whole_word_mask") or recipe.get("span_mask"):
            for word in oracle.units_of([i in SPECIALS for i in row], word_numbers(row)):
                assert len({labels[t] == -100 for t in word}) == 1


@given(
    rows=any_rows, seed=st.integers(0, 2**32), density=st.sampled_from([0.15, 0.5, 0.9]), mean=st.sampled_from([1, 3])
)
def test_t5_equals_its_plain_loop_and_its_targets_rebuild_the_sequence(rows, seed, density, mean):
    examples = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows]
    batch, rng = (
        PCGSpanCorruptionCollator(T5, density, mean, seed=seed, pad_to_multiple_of=4)(examples),
        oracle.Pcg(seed),
    )
    for row, inputs, labels in zip(rows, real_rows(batch), batch["labels"].tolist(), strict=True):
        targets = [label for label in labels if label != -100]
        assert (inputs, targets) == oracle.corrupt_row(row, SPECIALS, rng, SENTINELS, 3, density, mean)
        spans = {
            s: list(itertools.takewhile(lambda i: i < VOCAB, targets[targets.index(s) + 1 : -1]))
            for s in targets
            if s >= VOCAB
        }
        assert [i for shown in inputs for i in spans.get(shown, [shown])] == row
        assert not SPECIALS & set(targets[:-1])


def test_t5_refuses_what_it_would_garble(tok):
    with pytest.raises(ValueError, match="needs 25 sentinels.*20"):
        PCGSpanCorruptionCollator(T5)(make_rows(1, shortest=500, longest=500))
    with pytest.raises(ValueError, match="already holds"):
        PCGSpanCorruptionCollator(T5)([[5, 6, VOCAB]])
    with pytest.raises(ValueError, match="sentinels"):
        PCGSpanCorruptionCollator(tok)


@pytest.mark.parametrize(
    ("eligible", "cap", "expected"), [(1, None, 1), (10, None, 2), (30, None, 4), (100, None, 15), (100, 7, 7)]
)
def test_an_exact_count_is_that_of_the_original_bert(tok, eligible, cap, expected):
    batch = PCGMLMCollator(tok, exact_count=True, max_predictions=cap)(make_rows(20, 0, eligible, eligible))
    assert set((batch["labels"] != -100).sum(1).tolist()) == {expected}


def test_a_word_ids_column_overrules_the_tokenizer(tok):
    example = {"input_ids": [2, 5, 6, 95, 3, 7, 8, 3], "word_ids": [None, 0, 0, 1, None, 1, 1, None]}
    selected = PCGMLMCollator(tok, whole_word_mask=True, mlm_probability=0.5, seed=0)([example] * 100)["labels"] != -100
    same = [bool((selected[:, a] == selected[:, b]).all()) for a, b in [(1, 2), (2, 3), (3, 5), (5, 6)]]
    assert same == [True, False, False, True]


def test_the_published_vectors_are_the_oracles():
    assert json.loads(PATH.read_text()) == vectors()


@pytest.mark.parametrize("case", json.loads(PATH.read_text())["cases"], ids=lambda case: case["name"])
def test_the_package_gives_the_published_vectors(case):
    settings = {**case["settings"], "seed": int(case["seed"])}
    t5 = case["recipe"] == "t5"
    collator = PCGSpanCorruptionCollator(T5, **settings) if t5 else PCGMLMCollator(make_tokenizer(), **settings)
    if case["mode"] == "keyed":
        collator.set_epoch(int(case["epoch"]))
    if "progress" in case:
        collator.set_progress(case["progress"])
    for row in case["rows"]:
        example = {"input_ids": row["ids"], "mask_key": row["mask_key"] and int(row["mask_key"])}
        batch = collator([example], return_tensors="np")
        assert np.array_equal(batch["input_ids"], [row["inputs"]]) and np.array_equal(batch["labels"], [row["labels"]])


@pytest.mark.parametrize(
    ("folder", "command"), [("go", ["go", "run", "."]), ("rust", ["cargo", "run", "--quiet", "--"])]
)
@pytest.mark.slow
def test_a_port_gives_the_published_vectors(tmp_path, folder, command):
    required = os.environ.get("PCGMLM_REQUIRE_PORTS")
    if not required and not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    shutil.copytree(ROOT / "examples" / "ports" / folder, tmp_path / folder, ignore=shutil.ignore_patterns("target"))
    options = {"cwd": tmp_path / folder, "capture_output": True, "text": True, "timeout": 300}
    if (
        folder == "rust"
        and os.path.isdir(crates := "/usr/share/cargo/registry")
        and any("rand_pcg" in n for n in os.listdir(crates))
    ):
        (tmp_path / ".cargo").mkdir()  # Debian's crates, which need no network
        (tmp_path / ".cargo" / "config.toml").write_text(
            f'[source.crates-io]\nreplace-with = "debian"\n[source.debian]\ndirectory = "{crates}"\n'
        )
    if (
        folder == "rust"
        and not required
        and subprocess.run(["cargo", "fetch", "--config", "net.retry=0"], **options).returncode
    ):
        pytest.skip("cargo cannot fetch the crates rand_pcg and serde_json")
    done = subprocess.run([*command, PATH], **options)
    cases = sum(case["recipe"] == "token" for case in vectors()["cases"])
    assert (done.returncode, done.stdout) == (0, f"{cases} cases agree\n"), done.stderr
    broken = vectors()
    broken["cases"][0]["rows"][0]["inputs"][1] += 1
    (tmp_path / "broken.json").write_text(json.dumps(broken))
    assert subprocess.run([*command, tmp_path / "broken.json"], **options).returncode == 1
