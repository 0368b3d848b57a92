"""The corpus through the transforms and the mergeable context."""

import functools

import federated_language as fl
import pytest

import tff_xla
from tests import ways
from tests.conformance import replay
from tff_xla import native

pytestmark = pytest.mark.filterwarnings("ignore::tff_xla.FallbackWarning")
SAMPLE = replay.one_in(8, replay.SAMPLE)


@functools.cache
def mergeable(subrounds, default_num_clients):
    meshes = [ways.mesh(1), ways.mesh(2, start=1)]
    workers = [
        tff_xla.create_async_local_xla_execution_context(default_num_clients, mesh=mesh)
        for mesh in meshes[: 1 if subrounds == 1 else 2]
    ]
    return native.create_mergeable_comp_execution_context(workers, subrounds)


def mergeable_form(name):
    try:
        return native.compile_to_mergeable_comp_form(replay.load(name))
    except ValueError as error:
        assert "depends on aggregation" in str(error)
        pytest.skip("dependent aggregations")


@pytest.mark.parametrize("name", SAMPLE)
def test_mergeable_context(name):
    mergeable_form(name)
    replay.replay(name, functools.partial(mergeable, 3))


@pytest.mark.parametrize("subrounds", [1, 1000])
@pytest.mark.parametrize("name", replay.one_in(4, replay.SAMPLE[::4]))
def test_one_subround_and_more_than_clients(name, subrounds):
    mergeable_form(name)
    replay.replay(name, functools.partial(mergeable, subrounds))


@pytest.mark.parametrize("name", SAMPLE)
def test_the_parts_of_the_mergeable_form_make_up_the_whole(name):
    form, signature = mergeable_form(name), replay.load(name).type_signature
    state = form.up_to_merge.type_signature.result
    assert state.placement is fl.SERVER
    assert form.merge.type_signature.result.is_equivalent_to(state.member)
    assert form.after_merge.type_signature.result == signature.result

    def whole(*args):
        return form.after_merge(*args, form.up_to_merge(*args))

    whole.type_signature = signature
    replay.replay(name, functools.partial(ways.create, 1, 1), whole)


@pytest.mark.parametrize("name", SAMPLE)
def test_transforms(name):
    original = replay.load(name)
    once = native.transform_to_native_form(original)
    twice = native.desugar_and_transform_to_native(once)
    for computation in (once, twice):
        assert computation.type_signature == original.type_signature
        tree = computation.to_building_block()  # This checks all the types in it.
        fl.framework.check_has_unique_names(tree)
        replay.replay(name, functools.partial(ways.create, 1, 1), computation)
