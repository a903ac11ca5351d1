"""Opens files in long runs, and prints each set of cores that it was seen to have meanwhile."""

import os
import threading

USUAL: frozenset[int] = frozenset(os.sched_getaffinity(0))
ONE: frozenset[int] = frozenset([max(USUAL)])


def opens(count: int = 1000) -> set[frozenset[int]]:
    seen: set[frozenset[int]] = set()
    for _ in range(count):
        os.close(os.open(__file__, os.O_RDONLY))
        seen.add(frozenset(os.sched_getaffinity(0)))
    return seen


def report(case: str, seen: set[frozenset[int]]) -> None:
    print(case, sorted(map(sorted, seen)), flush=True)


def by_itself() -> None:
    os.sched_setaffinity(0, ONE)
    report("chosen by itself", opens())


def by_a_thread() -> None:
    seen: set[frozenset[int]] = {USUAL}
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.0001):
            seen.add(frozenset(os.sched_getaffinity(os.getpid())))

    watcher = threading.Thread(target=watch)
    watcher.start()
    opens(3000)
    done.set()
    watcher.join()
    report("seen by a thread", seen)


def by_the_parent() -> None:
    (started, tell), (chosen, choose) = os.pipe(), os.pipe()
    os.set_blocking(chosen, False)
    if (child := os.fork()) == 0:
        opens(100)
        os.write(tell, b".")
        while opens(20):
            try:
                os.read(chosen, 1)
                break
            except BlockingIOError:
                pass
        report("chosen by the parent", opens())
        os._exit(0)
    os.read(started, 1)
    os.sched_setaffinity(child, ONE)
    os.write(choose, b".")
    os.wait()


report("usual", opens())
for case in (by_itself, by_a_thread, by_the_parent):
    if os.fork() == 0:
        case()
        os._exit(0)
    os.wait()
