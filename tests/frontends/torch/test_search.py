"""A few seeded programs of the differential search, in this process."""

import pytest

from tests.search import comparison, searching, torch_programs


@pytest.mark.parametrize("number", range(3))
def test_programs_agree_with_pytorch(number, compiled):
    program, module = searching.draw(torch_programs.programs(), f"tests/{number}"), {}
    exec(program.source, module)
    [call] = module["CALLS"]
    found, wanted = module["build"]()(*call), module["expected"](*call)
    difference = comparison.difference(found, wanted, module["TOLERANCE"])
    assert difference is None, f"{difference}\n{program.reproduction()}"
