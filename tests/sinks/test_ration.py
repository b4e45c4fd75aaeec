from hypothesis import given
from hypothesis import strategies as st

from exporter.sinks.prometheus import ration


@given(st.lists(st.tuples(st.floats(0, 5), st.floats(0, 0.02)), min_size=1, max_size=200))
def test_whatever_its_clients_do_the_serving_thread_keeps_to_its_share(requests):
    """Each request comes after a pause, and takes some CPU time."""
    now = used = 0.0
    clocks = ration.monotonic, ration.thread_time
    ration.monotonic, ration.thread_time = lambda: now, lambda: used
    try:
        allowed = ration.CpuRation()
        for pause, seconds in requests:
            now += pause + seconds
            used += seconds
            now += allowed.rest_seconds()
            assert used <= 0.02 * now + 0.05 + 1e-9
        now += 15
        used += 0.02
        assert allowed.rest_seconds() == 0, "an ordinary scrape does not wait"
    finally:
        ration.monotonic, ration.thread_time = clocks


def test_a_long_collection_on_the_thread_does_not_make_a_scrape_time_out(monkeypatch):
    allowed, used = ration.CpuRation(), ration.thread_time()
    monkeypatch.setattr(ration, "thread_time", lambda: used + 0.5)
    assert 0 < allowed.rest_seconds() <= 2
