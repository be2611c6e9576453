"""No command loses the user's files, or publishes what was not meant to be."""

import json
import os
from pathlib import Path

import pytest
from helpers import labelled_texts, make_tokenizer, run_python

import hf_pcgmlm as pcg
from hf_pcgmlm.cli.main import main

COMMANDS = {  # each ends in the flag that takes its output, and is followed by a file that it writes
    "train": ("train --train_file corpus.txt --max_steps 2 --max_seq_length 16 --output_dir", "config.json"),
    "finetune": ("finetune model --train_file a.csv --max_steps 2 --output_dir", "config.json"),
    "compare": (
        "compare model --train_file a.csv --max_steps 1 --seeds 1 --output_dir",
        "best/config.json",
    ),
    "prepare": ("prepare --train_file corpus.txt --output_dir", "pcgmlm_prepared.json"),
    "tokenizer": ("tokenizer corpus.txt --output_dir", "tokenizer.json"),
    "export": ("export model", "config.json"),
    "mask": ("mask model corpus.txt --html", ""),
}
NO_SPLIT = {"validation_split_percentage": 0}
each_command = pytest.mark.parametrize("name", COMMANDS)
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def inputs(cli, corpus, model_dir):
    Path("a.csv").write_text("text,label\n" + "".join(f"{text},{k}\n" for k, text in labelled_texts()[:90]))


def run(name, output, *flags):
    """Return the exit status. An error with a traceback is raised."""
    return main([*COMMANDS[name][0].split(), str(output), *flags])


def contents(folder="."):
    return {path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@each_command
def test_a_folder_with_the_users_files_loses_none(name):
    one = ["notes.txt", "vocab.txt", "tokenizer.json", "eval_results.json", "loss.svg"]
    for folder, files in {"one": one, "two": ["README.md", "best/notes.txt", "comparison.md"]}.items():
        for file in files:
            Path(folder, file).parent.mkdir(exist_ok=True, parents=True)
            Path(folder, file).write_text(f"my {file}")
        before = contents(folder)
        assert run(name, folder) in (0, 2) and before <= contents(folder)
        if name in ("export", "compare"):
            assert run(name, folder, "--overwrite" + "_output_dir" * (name == "compare")) == 0
            assert before <= contents(folder)


@each_command
def test_writing_onto_an_input_is_refused_or_loses_nothing(name):
    before = contents()
    for output in ("corpus.txt", "a.csv", "model", "."):
        assert run(name, output) in (0, 2) and before <= contents()


@each_command
def test_a_link_is_written_through_and_stays_a_link(name):
    Path("real").mkdir() if name != "mask" else Path("real").touch()
    Path("link").symlink_to("real")
    assert run(name, "link") == 0 and Path("link").is_symlink() and Path("real", COMMANDS[name][1]).stat().st_size


KILLED = """
import os, sys
from hf_pcgmlm.cli.main import main
replace, calls = os.replace, []
for command in sys.argv[1:]:
    if (child := os.fork()) == 0:
        def die_at_the_second_file(source, target):
            calls.append("model" == os.path.basename(os.path.dirname(source)))
            os._exit(9) if sum(calls) == 2 else replace(source, target)
        os.replace = die_at_the_second_file
        os._exit(main(command.split()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9, command
"""


def test_a_command_that_is_killed_while_it_writes_runs_again_and_leaves_nothing_hidden():
    names = [name for name in COMMANDS if name != "mask"]
    run_python("-c", KILLED, *(f"{COMMANDS[name][0]} out-{name}" for name in names), cwd=Path.cwd())
    for name in names:
        flags = ["--resume_from_checkpoint", "true"] * (name in ("train", "finetune"))
        assert run(name, f"out-{name}", *flags) == 0 and Path(f"out-{name}", COMMANDS[name][1]).exists()
    assert not list(Path().rglob(".pcgmlm*"))


def test_prepare_writes_into_the_working_directory_and_a_tilde_is_the_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    pcg.export("model", "~/x")
    assert Path("home/x/config.json").exists() and not Path("~").exists()
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    pcg.prepare(train_file="../corpus.txt", output_dir=".")
    assert "pcgmlm_prepared.json" in os.listdir()


def test_saving_only_weights_keeps_the_tokenizers_files():
    Path("model/vocab.txt").write_text("[PAD]")
    pcg.save_bert(pcg.load_bert("model"), "model")
    assert Path("model/vocab.txt").exists()


def test_a_prepared_file_that_has_changed_is_refused(cli):
    run("prepare", "prepared")
    content = (path := Path("prepared/train.arrow")).read_bytes()
    path.write_bytes(content[:2000] + bytes(500) + content[2500:])
    assert "train.arrow is missing or incomplete, or has changed" in cli.error("train", "--train_file", "prepared")


@pytest.mark.parametrize("name", ["train", "finetune"])
def test_an_edited_card_outlives_a_resume(name):
    run(name, "out")
    Path("out/README.md").write_text(edited := "My words.\n" + Path("out/README.md").read_text())
    results = Path("out/train_results.json").read_text()
    assert run(name, "out", "--resume_from_checkpoint", "true") == 0
    assert (Path("out/README.md").read_text(), Path("out/train_results.json").read_text()) == (edited, results)
    for steps in ("4", "6"):
        assert run(name, "out", "--resume_from_checkpoint", "true", "--max_steps", steps) == 0
    assert [path.read_text() for path in Path("out").glob("*.bak")] == [edited]


def test_a_comparison_on_other_data_replaces_nothing_and_its_card_shows_no_staging_path(cli):
    run("compare", "out")
    Path("out/best/notes.txt").write_text("mine")
    assert run("compare", "out", "--seeds", "2") == 0 and Path("out/best/notes.txt").exists()
    before = contents("out")
    Path("a.csv").write_text(Path("a.csv").read_text().replace(",0", ",zero"))
    assert run("compare", "out") == 2 and contents("out") == before
    assert not any(b"pcgmlm-partial" in content for content in contents("out/best"))


def test_a_failed_push_says_that_the_model_was_saved(cli, monkeypatch):
    def refuse(*_):
        raise LookupError("no route")  # not an OSError, as httpx's errors are not

    monkeypatch.setattr("hf_pcgmlm.training.output.push_files", refuse)
    monkeypatch.setattr("transformers.Trainer.init_hf_repo", lambda self, **_: setattr(self, "hub_model_id", "a/b"))
    error = cli.error(*COMMANDS["train"][0].split(), "out", "--push_to_hub", "--save_strategy", "no")
    assert "the model is saved in out, but the push failed: no route" in error and Path("out/config.json").exists()


def test_test_examples_are_not_trained_on():
    rows = [{"text": text, "label": k} for k, text in labelled_texts()[:50]]
    found = pcg.finetune("model", train_dataset=rows, test_dataset=rows[:10], **NO_SPLIT, dry_run=True)
    assert (found["train_examples"], found["skipped"]) == (40, {"also in the test data": 10})


def test_a_name_that_occurs_once_is_in_no_saved_file_and_labels_stay_text():
    tokenizer = make_tokenizer(100)
    tokenizer.add_tokens([*"欧阳修文在北京住院了患者今天上午出去的很好们"][:20])
    tokenizer.save_pretrained("model")
    rows = [{"tokens": ["患者", "在", "北京", f"w{i}"], "tags": ["O", "O", "B-<img>", "O"]} for i in range(5, 40)]
    rows += [{"tokens": ["欧阳修文", "Xiomara", "住院"], "tags": ["B-PER", "I-PER", "O"]}]
    pcg.finetune("model", train_dataset=rows, **NO_SPLIT, max_steps=30, learning_rate=0.01)
    names = [spelt for name in ("欧阳修文", "Xiomara") for spelt in (name.encode(), json.dumps(name)[1:-1].encode())]
    assert not any(name in content for content in contents("finetuned") for name in names)
    assert [each["text"] for each in pcg.predict("finetuned", ["患者在北京 w6"])[0]["entities"]] == ["北京"]
    rows = [{"text": f"w{i}", "label": "<img src=x>" if i % 9 else "<b>"} for i in range(5, 90)]
    pcg.finetune("model", train_dataset=rows, max_steps=1, learning_rate=0, linear_probe=False, output_dir="constant")
    assert "Warning" in (card := Path("constant/README.md").read_text()) and "<img" not in card and "<b>" not in card


@pytest.mark.parametrize("name", ["train", "finetune", "export"])
def test_overwriting_replaces_only_a_model(name):
    flag = "--overwrite" + "_output_dir" * (name != "export")
    Path("out").mkdir()
    for file in ("config.json", "vocab.txt", "loss.svg", "training_args.bin"):
        Path("out", file).write_text(json.dumps({"model_type": f"my {file}"}))
    before = contents("out")
    assert run(name, "out", flag) == 0 and before <= contents("out")
    kept = set(Path("out").glob("*.bak"))
    assert run(name, "out", flag, *["--seed", "1"] * (name != "export")) == 0 and before <= contents("out")
    assert set(Path("out").glob("*.bak")) - kept <= {Path("out/vocab.txt.1.bak")}


def test_a_string_in_a_list_is_a_text_even_if_it_names_a_file():
    Path("secret.txt").write_text("w5 w6\n" * 50)
    run("finetune", "out")
    assert [each["text"] for each in pcg.predict("out", ["secret.txt"])] == ["secret.txt"]
    assert pcg.inspect_tokenizer(["secret.txt"], tokenizer_name="model")["documents"] == 1
    assert pcg.predict("out", []) == []
    assert len(pcg.predict("out", "secret.txt")) == len(pcg.predict("out", [Path("secret.txt")])) == 50
    with pytest.raises(pcg.UsageError, match="either files, each as a Path, or texts"):
        pcg.predict("out", [Path("a.csv"), "secret.txt"])


TELEMETRY = """
import os, sys
class Watch:
    def find_spec(self, name, *_):
        if name == "onnxruntime.capi":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.meta_path.insert(0, Watch())
del os.environ["ORT_DISABLE_TELEMETRY"]
import hf_pcgmlm
eval(sys.argv[1])
"""


def test_onnx_runtime_loads_with_its_telemetry_off():
    run("finetune", "out")
    for call in ("hf_pcgmlm.export('out', 'onnx', format='onnx')", "hf_pcgmlm.predict('onnx', ['w5'])"):
        assert run_python("-c", TELEMETRY, call, cwd=Path.cwd()) == "1\n"
