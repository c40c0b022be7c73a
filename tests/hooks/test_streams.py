"""Work that is left on a side stream. On a machine with a GPU these use its real streams."""

import pytest
import torch
import triton
import triton.language as tl

from fkverify.hooks import streams


@triton.jit
def _clear(x):
    tl.store(x, 0)


def aside(work):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    return side


def through_a_third_stream(side):
    third = torch.cuda.Stream()
    third.wait_stream(side)
    torch.cuda.current_stream().wait_stream(third)


def by_reading_a_number(side):
    with side:
        torch.ones(1, device="cuda").item()


def by_polling(side):
    while not side.query():
        pass


WORK = {"op": lambda x: x.add_(1), "launch": lambda x: _clear[(1,)](x)}
JOINS = {
    "wait_stream": lambda side: torch.cuda.current_stream().wait_stream(side),
    "wait_event": lambda side: side.record_event().wait(),
    "event": lambda side: side.record_event().synchronize(),
    "stream": lambda side: side.synchronize(),
    "device": lambda side: torch.cuda.synchronize(),
    "accelerator": lambda side: torch.accelerator.synchronize(),
    "third stream": through_a_third_stream,
    "item": by_reading_a_number,
    "polling": by_polling,
}
NO_JOINS = {
    "none": lambda side: None,
    "the wrong way": lambda side: side.wait_stream(torch.cuda.current_stream()),
    "its own stream": lambda side: torch.cuda.current_stream().synchronize(),
    "a third stream alone": lambda side: torch.cuda.Stream().wait_stream(side),
}


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("ending", JOINS | NO_JOINS)
def test_work_on_a_side_stream_must_be_waited_for(device, work, ending):
    x = torch.ones(1, device=device)
    with streams.watched() as seen:
        (JOINS | NO_JOINS)[ending](aside(lambda: WORK[work](x)))
    assert seen.unjoined == (ending in NO_JOINS)


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("is_recorded_early", [False, True])
def test_an_event_covers_only_the_work_before_it(device, work, is_recorded_early):
    x, event = torch.ones(1, device=device), torch.cuda.Event()
    with streams.watched() as seen:
        with torch.cuda.Stream():
            steps = [lambda: WORK[work](x), event.record]
            for step in reversed(steps) if is_recorded_early else steps:
                step()
            x.view(1), torch.empty_like(x)  # no work for the GPU
        event.wait()
    assert seen.unjoined == is_recorded_early


def test_a_side_stream_that_is_left_current_is_unjoined_and_the_callers_comes_back(device):
    callers = torch.cuda.current_stream()
    with streams.watched() as seen:
        torch.cuda.set_stream(torch.cuda.Stream())
        torch.ones(1, device=device)
    assert seen.unjoined and torch.cuda.current_stream() == callers
