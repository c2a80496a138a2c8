import pytest

from fuzz import check


@pytest.mark.parametrize("seed", range(24))
def test_agrees_with_eager(seed, device):
    report = check(seed, device)
    assert report is None, report


def test_a_wrong_backend_is_caught_and_its_program_shrunk():
    def off_by_one(graph, _inputs):
        return lambda *args: [result + 1 for result in graph(*args)]

    report = check(3, backend=off_by_one)
    assert "differs" in report or "share memory" in report
    assert len(report.splitlines()) <= 8
