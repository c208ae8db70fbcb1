import pytest
import threadpoolctl

from poolkit.system import host, machine, threads


@pytest.fixture(autouse=True)
def undecided_on_64_cores(monkeypatch):
    monkeypatch.setattr(threads.limit, "value", 0)
    monkeypatch.setattr(host, "cores", lambda: 64)
    monkeypatch.setattr(threads, "usable_cores", lambda: 64)
    for name in ("POOLKIT_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


def system_with(root, membership, files):
    for name, text in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return str(root)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "800000 100000"}, 4),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_cores_follow_the_containers_quota(tmp_path, membership, files, cores):
    assert machine.usable_cores(system_with(tmp_path, membership, files)) == cores


def test_memory_follows_the_containers_limit(tmp_path):
    assert machine.usable_memory(system_with(tmp_path, "0::/", {"memory.max": "1048576"})) == 1 << 20


@pytest.mark.parametrize(
    ("environment", "count"),
    [
        ({}, 64),
        ({"POOLKIT_NUM_THREADS": "3", "OMP_NUM_THREADS": "5"}, 3),
        ({"OMP_NUM_THREADS": "5,2"}, 5),
        ({"OMP_NUM_THREADS": "500"}, 64),
        ({"OMP_NUM_THREADS": "many"}, 64),
    ],
)
def test_the_default_follows_the_environment(monkeypatch, environment, count):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert threads.get_num_threads() == count


def test_bad_counts_are_refused(monkeypatch):
    monkeypatch.setenv("POOLKIT_NUM_THREADS", "-2")
    with pytest.raises(ValueError, match="POOLKIT_NUM_THREADS is '-2'"):
        threads.get_num_threads()
    for count, error in [(0, ValueError), (10**30, ValueError), (2.0, TypeError), (True, TypeError)]:
        with pytest.raises(error, match="n is"):
            threads.set_num_threads(count)


def test_threadpoolctl_sees_and_limits_the_pool():
    assert [p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "poolkit"] == [64]
    with threadpoolctl.threadpool_limits(1):
        assert threads.get_num_threads() == 1
    assert threads.get_num_threads() == 64
