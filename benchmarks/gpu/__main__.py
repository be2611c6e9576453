"""Checks and measures one CUDA card, offline. With `--device cpu`, the same code runs on small models."""

import argparse
import sys
from pathlib import Path

from .packages import add_wheels, missing_packages

PARTS = ("parity", "train", "speed", "budget", "workflows", "bert_speed")  # the most telling first


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--wheels", type=Path, help="a folder with the wheels of the packages that this Python lacks")
    parser.add_argument("--output_dir", type=Path, default=Path("build/gpu"), help="gets PART.md for each part")
    parser.add_argument("--train_file", type=Path, help="the text for `budget`; by default, generated text")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)}")
    add_wheels(options.wheels, Path("build/wheels"))
    if missing := missing_packages():
        version = "{}.{}".format(*sys.version_info)
        parser.error(
            f"{sys.executable} lacks {', '.join(missing)}. On a machine with a network, run\n  pip download "
            f"--only-binary :all: --python-version {version} --dest wheels {' '.join(map(repr, missing))}\n"
            "and bring that folder: make gpu WHEELS=wheels"
        )

    from .parts import run_parts

    return run_parts(options.parts or PARTS, options)


if __name__ == "__main__":
    sys.exit(main())
