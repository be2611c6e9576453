import pytest
from helpers import run_python

# Without `destroy_process_group`'s pause, about one pair in four ends in SIGABRT.
PAIRS = """
import gc, os, sys, torch, torch.distributed as dist
from hf_pcgmlm.training.devices import destroy_process_group

def start(pair, rank):
    global held
    if pid := os.fork():
        return pid
    dist.init_process_group("gloo", f"file://{os.getcwd()}/{pair}", rank=rank, world_size=2)
    held = dist.group.WORLD  # as a DDP model does
    sys.setswitchinterval(5)
    for _ in range(5):
        dist.all_reduce(torch.ones(3))
    destroy_process_group()
    sys.exit()

gc.freeze()  # exits are quicker
for pair in range(10):
    print(*(os.waitpid(pid, 0)[1] for pid in [start(pair, 0), start(pair, 1)]), flush=True)
"""


@pytest.mark.slow
@pytest.mark.distributed
@pytest.mark.extended
def test_ranks_that_exit_right_after_a_collective_do_not_abort(tmp_path):
    assert run_python("-c", PAIRS, cwd=tmp_path).split() == ["0"] * 20
