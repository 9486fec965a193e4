import threading
import time
from functools import partial

import pytest

from lit_data.parallel import thread_map
from lit_data.storage.overlap import overlapped, uninterrupted, waiting


def test_calls_that_never_wait_run_here_and_only_when_asked_for():
    threads = []
    with overlapped([lambda: threads.append(threading.current_thread())] * 3) as results:
        next(results)
        assert len(threads) == 1
        list(results)
    assert threads == [threading.current_thread()] * 3


def test_calls_wait_together_but_run_one_at_a_time():
    everyone, running = threading.Barrier(4, timeout=60), []

    def call(number):
        with waiting():
            everyone.wait()
        running.append(number)
        time.sleep(0.002)
        return running.pop(), len(running)

    before = threading.active_count()
    with overlapped([partial(call, number) for number in range(12)], width=4) as results:
        assert list(results) == [(number, 0) for number in range(12)]
    assert threading.active_count() <= before


def test_a_call_that_holds_a_lock_keeps_its_turn():
    lock = threading.Lock()

    def call():
        with uninterrupted():
            is_free = lock.acquire(blocking=False)
            with waiting():
                time.sleep(0.002)
            lock.release()
        return is_free

    with overlapped([call] * 5) as results:
        assert list(results) == [True] * 5


def test_the_first_error_in_order_is_raised_and_no_thread_stays():
    def call(number):
        with waiting():
            time.sleep(0.01 * (5 - number))
        return 1 / (number % 2) if number == 2 else [number][number // 3]

    before = threading.active_count()
    with (
        pytest.raises(ZeroDivisionError),
        overlapped(partial(call, n) for n in range(1, 5)) as all_,
    ):
        list(all_)
    assert threading.active_count() <= before


def test_an_interrupt_waits_for_no_call_and_none_goes_on():
    begun, released, threads, went_on = threading.Event(), threading.Event(), [], []

    def interrupted():
        with waiting():
            assert begun.wait(60)
            raise KeyboardInterrupt

    def hanging():
        threads.append(threading.current_thread())
        with waiting():
            begun.set()
            released.wait(60)
        went_on.append(True)

    with pytest.raises(KeyboardInterrupt), overlapped([interrupted, hanging]) as results:
        list(results)
    assert threads[0].is_alive()
    released.set()
    threads[0].join()
    assert not went_on


def test_threads_keep_the_order_and_take_few_items_ahead():
    items = iter(range(1000))
    results = thread_map(str, items)
    assert [next(results) for _ in range(3)] == ["0", "1", "2"]
    assert next(items) < 100
