import asyncio
import time
from collections import Counter
from functools import partial

import pytest
from fsspec.asyn import get_loop

from lit_data.parallel import thread_map
from lit_data.storage import remote


@pytest.fixture(autouse=True)
def short_silence(monkeypatch):
    monkeypatch.setattr(remote, "SILENCE", 0.5)


def test_requests_that_hang_together_are_all_sent_again_before_any_is_a_third_time():
    sent, all_resent = Counter(), asyncio.Event()

    async def request(number):
        sent[number] += 1
        if sent[number] == 1:
            await asyncio.Event().wait()
        if sum(count > 1 for count in sent.values()) == 16:
            all_resent.set()
        await all_resent.wait()
        return number

    def answer(number):
        return remote.first_answer(partial(request, number), get_loop())

    assert list(thread_map(answer, range(16))) == list(range(16))
    assert set(sent.values()) == {2}


def test_a_back_end_that_is_slow_to_start_is_asked_once():
    sent = []

    async def request():
        time.sleep(1.5 * remote.SILENCE)
        return "answer"

    assert remote.first_answer(lambda: sent.append(1) or request(), get_loop()) == "answer"
    assert sent == [1]
