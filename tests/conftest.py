import gc
import json
import os
import random
import shutil
import tempfile

_CACHE = tempfile.mkdtemp(prefix="pcgmlm-tests-")
for _name in ("HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_METRICS_CACHE"):
    os.environ[_name] = os.path.join(_CACHE, _name)
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # here and in every child: another thread count rounds differently

import pytest  # noqa: E402
import torch  # noqa: E402
from helpers import make_tokenizer, scramble, small_model  # noqa: E402
from hypothesis import settings  # noqa: E402

from hf_pcgmlm.cli.main import main  # noqa: E402

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.set_threshold(200_000)
    gc.freeze()  # or every full collection walks all the objects of the imported libraries


def pytest_unconfigure():
    shutil.rmtree(_CACHE, ignore_errors=True)


@pytest.fixture(scope="session")
def tok():
    return make_tokenizer()


@pytest.fixture
def model_dir(tmp_path, tok):
    scramble(small_model()).save_pretrained(tmp_path / "model")
    tok.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def corpus(tmp_path):
    rng = random.Random(0)
    lines = (" ".join(f"w{rng.randrange(5, 60)}" for _ in range(rng.randint(4, 30))) for _ in range(200))
    (tmp_path / "corpus.txt").write_text("\n".join(lines) + "\n")
    return tmp_path / "corpus.txt"


@pytest.fixture
def quick(corpus):
    return ["train", "--train_file", corpus, "--max_steps", 3, "--max_seq_length", 16]


@pytest.fixture
def upstream_in_float64(monkeypatch):
    """transformers rounds its queries, keys and logits to float32 with `.float()`. Without that, it is exact."""
    single = torch.Tensor.float
    monkeypatch.setattr(torch.Tensor, "float", lambda x: x if x.dtype == torch.float64 else single(x))


class Cli:
    """`pcgmlm` in this process."""

    def __init__(self, capture):
        self.capture = capture

    def _run(self, arguments, status):
        self.capture.readouterr()
        code = main([str(argument) for argument in arguments])
        self.out, self.err = self.capture.readouterr()
        assert code == status, self.err

    def text(self, *arguments):
        self._run(arguments, 0)
        return self.out

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def error(self, *arguments):
        self._run(arguments, 2)
        assert self.out == "" and self.err.count("pcgmlm: error:") == 1
        return self.err.splitlines()[-1]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cli(capsys)
