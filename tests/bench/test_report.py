import pytest

from poolkit.bench import report, summary
from poolkit.bench.results import Line, Results, Timing

MACHINE = {"processor": "A chip", "threads": 2, "target": "avx2", "backend": "cpu", "scale": 1}
MACHINE |= {"command": "poolkit bench", "versions": {}, "absent": ["openvino"]}


def line(section, row, layout="", mode="infer", **milliseconds):
    return Line(
        section, row, layout, mode, {peer: Timing("ok", "", ms / 1e3) for peer, ms in milliseconds.items()}
    )


@pytest.fixture
def results():
    lines = [
        line("network", "stem", "first", poolkit=2, floor=1, torch=64),
        line("network", "stem", "last", poolkit=8, floor=1, torch=4),
        line("window_size", "max_5x5", poolkit=1, opencv=2),
        line("window_size", "max_101x101", poolkit=4, opencv=3.9),
        line("post", "stem", poolkit=10),
        line("post", "stem", mode="post", poolkit=11),
    ]
    lines[0].timings["jax"] = Timing("wrong", "the result is 3, not 4")
    return Results(MACHINE, lines)


def test_means_are_geometric_and_against_the_best_peer_in_any_layout(results):
    label, *found = next(summary.means(results))
    assert (label, found) == ("network", pytest.approx([2, 1, 0.5, 4]))


def test_figures_compare_rows(results):
    found = {label: value for label, value, _ in summary.figures(results)}
    assert found == pytest.approx({"three post-ops over the plain call": 1.1, "101x101 over 5x5, worst": 4})


def test_a_row_loses_when_over_five_per_cent_behind(results):
    assert [each.label for each in summary.losing(results)] == ["stem last"]


def test_the_report_shows_losses_wrong_results_and_absent_peers(results):
    text = report.render(results, markdown=True)
    assert "| stem first | 2.00 | 1.00 | 64.0 | WRONG | 2.00x | 2.00x |" in text
    assert "| network | stem last | torch | 8.00 | 4.00 | 2.00x |" in text
    assert "| stem first | jax | wrong | the result is 3, not 4 |" in text
    assert "Not installed: openvino." in text


def test_results_survive_json(results, tmp_path):
    results.save(tmp_path / "results.json")
    assert Results.load(tmp_path / "results.json") == results


def test_charts_are_drawn_for_the_rows_present(results, tmp_path):
    pytest.importorskip("matplotlib")
    from poolkit.bench import charts

    lead, window_size = (path.read_text() for path in charts.draw(results, tmp_path))
    assert "0.500x torch" in lead
    assert "opencv" in window_size
