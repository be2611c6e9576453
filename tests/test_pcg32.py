import copy
import pickle

import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_pcgmlm import PCG32
from hf_pcgmlm.pcg32 import hash_ints, normals


def test_known_steps():
    rng = PCG32(42)
    assert (
        " ".join(f"{rng.next_u32():08x}" for _ in range(6)) == "a15c02b7 7b47f409 ba1d3330 83d2f293 bfa4784b cbed606e"
    )
    rng = PCG32(0)
    steps = [rng.next_u32() for _ in range(1024)]
    assert [*steps[:3], steps[-1]] == [1203932051, 3113183783, 2101201694, 1247616890]


def test_known_draws():
    assert PCG32(1).uniform() == 0.6071146506640145
    rng = PCG32(0)
    assert [rng.below(10) for _ in range(8)] == [1, 3, 4, 2, 5, 7, 2, 6]
    rng = PCG32(0)
    assert [rng.normal(), rng.normal()] == pytest.approx([-0.809237002555057, 0.05487465048869301], abs=1e-15)
    assert hash_ints(42, 1, 2, 5, 6, 7, 8, 9, 10, 11, 3) == 13929735438237501269


def test_a_substream_depends_on_the_seed_and_not_on_earlier_draws():
    rng = PCG32(0)
    rng.uniform()
    init = rng.substream("init")
    assert [init.next_u32(), init.next_u32()] == [2041846293, 2387608160]
    for k, name in enumerate(["init", "dropout", "shuffle", "sample"], 1):
        assert PCG32(7).substream(name).uniform() == oracle.Pcg(oracle.mix64((7 + k * oracle.G) % 2**64), k).uniform()


@given(st.integers(-5, 2**65), st.integers(0, 2**64 - 1), st.sampled_from([1, 7, 2**31 + 1, 3 * 2**30, 2**32]))
def test_every_call_equals_the_plain_definition(seed, seq, n):
    ours, plain = PCG32(seed, seq), oracle.Pcg(seed, seq)
    for _ in range(10):
        assert (ours.next_u32(), ours.uniform(), ours.below(n)) == (plain.next_u32(), plain.uniform(), plain.below(n))


def test_normals_in_blocks_carry_the_spare_over():
    ours, plain = PCG32(3), oracle.Pcg(3)
    drawn = [x for count in (3, 0, 1, 1, 4, 3) for x in normals(ours, count)]
    assert drawn == pytest.approx([x for _ in range(6) for x in plain.normal_pair()], abs=1e-14)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda rng: pickle.loads(pickle.dumps(rng))])
def test_a_copy_goes_on_alone(clone):
    rng = PCG32(5)
    assert clone(rng).uniform() == rng.uniform()


@pytest.mark.parametrize("call", [lambda r: r.below(0), lambda r: r.below(2**32 + 1), lambda r: r.substream("other")])
def test_bad_arguments_are_refused(call):
    with pytest.raises(ValueError):
        call(PCG32(0))
