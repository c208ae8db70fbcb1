from poolkit.bench import runner
from poolkit.bench.peers import Options
from poolkit.bench.results import Timing
from poolkit.bench.sections import BenchRow, Section
from poolkit.bench.workloads.window import Window


def test_later_rounds_keep_the_lowest_time_and_any_fault_of_peers_within_reach(monkeypatch):
    seconds = {"poolkit": [9, 2, 3], "floor": [1, None], "numpy": [5, 4, 6], "scipy": [50]}

    def run_peer(peer, works, options):
        for work in works:
            time = seconds[peer].pop(0)
            yield work, Timing("ok" if time else "wrong", seconds=time)

    monkeypatch.setattr(runner, "_run_peer", run_peer)
    section = Section("science", (BenchRow("row", Window.of("max", (1, 1, 8), (2,))),), tuple(seconds))
    (line,) = runner.run([section], Options(1, 0.1, False), {}, rounds=3).lines
    assert [timing.seconds for timing in line.timings.values()] == [2, None, 4, 50]
    assert not any(seconds.values())
