from types import SimpleNamespace

import pytest

from fitserve.llama.measuring import contention


@pytest.mark.parametrize(
    ("cpus", "busy_cores", "waiting_cores", "is_high"),
    [(64, 3, 0, False), (64, 50, 0, True), (64, 3, 0.5, True), (2, 0.1, 0.1, False), (2, 1, 0, True)],
)
def test_two_threads_notice_a_busy_host_and_their_own_waits(
    monkeypatch, tmp_path, cpus, busy_cores, waiting_cores, is_high
):
    clock = SimpleNamespace(now=0)
    (tmp_path / "1").mkdir()

    def reach(seconds):
        clock.now = seconds
        (tmp_path / "1" / "schedstat").write_text(f"5 {int(seconds * waiting_cores * 1e9)} 7")

    def cpu_times(percpu):
        return [SimpleNamespace(user=clock.now * busy_cores / cpus)] * cpus

    monkeypatch.setattr(contention, "_THREADS", tmp_path)
    monkeypatch.setattr(contention, "os", SimpleNamespace())
    monkeypatch.setattr(contention, "time", SimpleNamespace(monotonic=lambda: clock.now, process_time=int))
    monkeypatch.setattr(contention, "psutil", SimpleNamespace(cpu_count=lambda: cpus, cpu_times=cpu_times))
    reach(1)
    watch = contention.Contention(2)
    reach(11)
    assert watch.is_high() == is_high
