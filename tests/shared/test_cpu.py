import pytest

from fedrt.shared import cpu


@pytest.fixture(autouse=True)
def host_with_16_cores(tmp_path, monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 16)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(cpu, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(cpu, "CGROUP_DIRECTORY", tmp_path)


@pytest.mark.parametrize(
    ("value", "expected"),
    [("3", 3), (" 4,2", 4), ("64", 16), ("", 16), ("0", 16), ("-1", 16), ("many", 16)],
)
def test_omp_num_threads_limits_the_core_count(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert cpu.count_available_cores() == expected


def make_v1_files(quota_us):
    return {"cpu/cpu.cfs_quota_us": f"{quota_us}\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 16),
        ("0::/a/b", {"a/cpu.max": "150000 50000\n", "a/b/cpu.max": "800000 100000\n"}, 3),
        ("0::/a", {"b/cpu.max": "100000 100000\n"}, 16),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/id\n0::/", make_v1_files(400000), 4),
        ("2:cpu:/", make_v1_files(-1), 16),
    ],
)
def test_a_cgroup_quota_limits_the_core_count(tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu.count_available_cores() == expected
