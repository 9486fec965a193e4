import threading
from contextlib import closing
from itertools import count

from lit_data.parallel import thread_map


def test_calls_run_together_and_results_come_in_order():
    together = threading.Barrier(4, timeout=60)
    assert list(thread_map(lambda n: (together.wait(), n)[1], range(8), 4)) == list(range(8))


def test_items_are_taken_only_so_far_ahead_and_closing_ends_the_threads():
    items = count()
    with closing(thread_map(lambda _: threading.current_thread(), items, 2, ahead=3)) as results:
        thread = next(results)
    assert next(items) == 4
    assert not thread.is_alive()


def test_no_thread_is_started_unless_asked_for():
    threads = set(thread_map(lambda _: threading.current_thread(), range(3), when=False))
    assert threads == {threading.current_thread()}
