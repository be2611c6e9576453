"""Running in a Python that was not set up for this project, without a network and without changing it."""

import importlib
import os
import sys
import tomllib
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _unmet(requirements: list[str], extras: set[str], seen: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and the versions of each of these packages, or of those that they need, that is not installed."""
    from packaging.requirements import Requirement

    for each in map(Requirement, requirements):
        if str(each) in seen or (each.marker and not any(each.marker.evaluate({"extra": x}) for x in {"", *extras})):
            continue
        seen.add(str(each))
        found = next(iter(metadata.distributions(name=each.name)), None)
        if found is None or not each.specifier.contains(found.version, prereleases=True):
            yield each.name + f"[{','.join(each.extras)}]" * bool(each.extras), str(each.specifier)
        elif each.name != "torch":  # a cluster's own build often brings CUDA's libraries in another way
            yield from _unmet(found.requires or [], each.extras, seen)


def missing_packages() -> list[str]:
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    if not list(metadata.distributions(name="packaging")):
        return ["packaging", *wanted]
    return sorted({name + versions for name, versions in _unmet(wanted, set(), set())})


def add_wheels(wheels: Path | None, target: Path) -> None:
    """Unpack the wheels that are needed into `target`. This process and its children then find it and the project."""
    folders = [str(target.absolute())] * bool(wheels) + [str(ROOT)]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join([*folders, *filter(None, [os.environ.get("PYTHONPATH")])])
    unused = (
        {path.name.split("-")[0].lower().replace(".", "_"): path for path in wheels.glob("*.whl")} if wheels else {}
    )
    while unused:  # a package that is unpacked may need others
        plain = str.maketrans("-.[<>=!~", "__      ")
        if not (names := {each.lower().translate(plain).split()[0] for each in missing_packages()} & unused.keys()):
            break
        for name in names:
            with zipfile.ZipFile(unused.pop(name)) as wheel:
                wheel.extractall(target)
        importlib.invalidate_caches()
