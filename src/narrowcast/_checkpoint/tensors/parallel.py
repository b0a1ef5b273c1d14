"""Working through windows on several threads, with a bound on the values in memory."""

import mmap
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from narrowcast._checkpoint.tensors.windows import USUAL_VALUES, Window
from narrowcast._settings import this_thread

_VALUES_IN_MEMORY = 10 << 20

_MOST_THREADS = _VALUES_IN_MEMORY // USUAL_VALUES
"""More threads would only wait for their windows to fit in memory."""

_THREAD_ADDRESS_SPACE = 80 << 20
"""A thread's stack, and the heap that glibc reserves for it."""

_SHARED_ADDRESS_SPACE = 320 << 20
"""For the windows in flight and for LLVM, which ends the process if it runs out."""

_Item = TypeVar("_Item")


def usable_threads(asked: int) -> int:
    """How many threads `for_each_window` would try to run now. Under `ulimit -v` there is room for only a few."""
    for count in range(min(asked, _MOST_THREADS), 1, -1):
        try:
            # The pages are never touched, so this takes no memory.
            mmap.mmap(-1, _SHARED_ADDRESS_SPACE + (count - 1) * _THREAD_ADDRESS_SPACE).close()
        except OSError:
            continue
        return count
    return 1


@contextmanager
def kernels_on_this_thread() -> Iterator[None]:
    was_alone, this_thread.alone = this_thread.alone, True
    try:
        yield
    finally:
        this_thread.alone = was_alone


def for_each_window(items: Iterable[tuple[_Item, Window]], work: Callable[[_Item, Window], None], threads: int) -> int:
    """Call `work` on every item's window, with a bound on the values in flight. Stop at the first error or Ctrl-C.

    Returns how many threads ran. The calling thread is one of them.
    """
    pending = iter(items)
    # Only the thread that holds `taking` waits on `room`, so windows start in order and one `notify` is enough.
    taking, room = threading.Lock(), threading.Condition()
    errors: list[BaseException] = []
    in_flight = 0

    def may_start(window: Window) -> bool:
        # A window that is over the bound by itself runs alone.
        return in_flight == 0 or in_flight + window.size <= _VALUES_IN_MEMORY

    def take() -> tuple[_Item, Window] | None:
        """The next item, once there is room for its window. None when the work is over."""
        nonlocal in_flight
        with taking:
            taken = None if errors else next(pending, None)
            if taken is None:
                return None
            _, window = taken
            with room:
                room.wait_for(lambda: errors or may_start(window))
                in_flight += window.size
            return None if errors else taken

    def stop(error: BaseException) -> None:
        with room:
            errors.append(error)
            room.notify()

    def drain() -> None:
        nonlocal in_flight
        try:
            # The windows are the parallelism here.
            with kernels_on_this_thread():
                while taken := take():
                    item, window = taken
                    work(item, window)
                    with room:
                        in_flight -= window.size
                        room.notify()
        except BaseException as error:
            stop(error)

    wanted = usable_threads(threads)
    helpers: list[threading.Thread] = []
    try:
        while len(helpers) < wanted - 1 and (helper := _started(drain)):
            helpers.append(helper)
        drain()
    except BaseException as error:
        stop(error)
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return 1 + len(helpers)


def _started(function: Callable[[], None]) -> threading.Thread | None:
    """A running thread, or None if the system allows no more."""
    thread = threading.Thread(target=function)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread
