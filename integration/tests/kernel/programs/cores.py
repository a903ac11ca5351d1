"""Opens files in long runs, and prints whether it was seen meanwhile to have other cores than it was given."""

import os
import threading
from collections.abc import Callable

USUAL: set[int] = os.sched_getaffinity(0)


def opens(count: int) -> bool:
    given: set[int] = os.sched_getaffinity(0)
    has_changed: bool = False
    for _ in range(count):
        os.close(os.open(__file__, os.O_RDONLY))
        has_changed |= os.sched_getaffinity(0) != given
    return has_changed


def watch(pid: int, is_over: Callable[[], bool]) -> bool:
    has_changed: bool = False
    while not is_over():
        has_changed |= os.sched_getaffinity(pid) != USUAL
    return has_changed


def itself() -> bool:
    return opens(1000)


def itself_on_one_core() -> bool:
    os.sched_setaffinity(0, [max(USUAL)])
    return opens(1000)


def a_thread() -> bool:
    done = threading.Event()
    seen: list[bool] = []
    watcher = threading.Thread(target=lambda: seen.append(watch(os.getpid(), lambda: done.wait(0.0001))))
    watcher.start()
    opens(3000)
    done.set()
    watcher.join()
    return seen[0]


def the_parent() -> bool:
    if (child := os.fork()) == 0:
        os._exit(opens(10000))
    return watch(child, lambda: os.waitpid(child, os.WNOHANG)[0] != 0)


def the_parent_after_a_choice() -> bool:
    os.sched_setaffinity(os.getppid(), USUAL)
    return the_parent()


for case in (itself, itself_on_one_core, a_thread, the_parent, the_parent_after_a_choice):
    if os.fork() == 0:
        print(case.__name__, case(), flush=True)
        os._exit(0)
    os.wait()
