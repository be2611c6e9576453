"""`pcgmlm` under FSDP on CPUs. torch can shard there, but accelerate quietly takes DDP instead unless told so."""

import os
import sys

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from hf_pcgmlm.cli.main import main

start = AcceleratorState.__init__


def start_sharded(state, *args, fsdp_plugin=None, **kwargs):
    start(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin


if __name__ == "__main__":
    assert os.environ["ACCELERATE_USE_FSDP"] == "true"
    AcceleratorState.__init__ = start_sharded
    sys.exit(main())
