"""Makes seeded random sequences of file calls in the current folder, and prints each result and the tree."""

import ctypes
import errno
import fcntl
import os
import random
import stat
import sys
from collections.abc import Callable, Iterator

LIBC = ctypes.CDLL(None, use_errno=True)
CWD = -100
OPTIONS: list[int] = [
    *[os.O_CREAT] * 4,
    *[os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW, os.O_DIRECTORY, os.O_CLOEXEC, os.O_SYNC, os.O_NOATIME],
]
MODES: list[int] = [0o755, 0o755, 0o700, 0o644, 0o600, 0o444, 0o555, 0o311, 0o200, 0o1777]
descriptors: list[int] = []


def name(depth: int = 0) -> bytes:
    """It never climbs, so nothing leaves the folder of its sequence."""
    parts = random.choices(["a", "b", "c", "d", "."], [5, 5, 4, 3, 1], k=depth or random.choice([1, 1, 1, 2, 2, 3]))
    return (random.choice(["/", "/", "//"]).join(parts) + random.choice([""] * 11 + ["/"])).encode()


def held() -> int:
    return random.choice(descriptors) if descriptors and random.random() < 0.95 else 999


def at() -> list[object]:
    return [CWD if random.random() < 0.75 else held(), name()]


def flags() -> int:
    # O_NONBLOCK, since a name may be a FIFO.
    chosen = os.O_NONBLOCK | random.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR])
    for option in random.sample(OPTIONS, random.randrange(4)):
        chosen |= option
    return chosen | random.choice([0] * 20 + [os.O_PATH, os.O_TMPFILE])


def times() -> object:
    omit = (1 << 30) - 2
    return (ctypes.c_long * 4)(5, random.choice([0, omit]), random.randrange(1, 99), random.choice([0, 0, omit, -1]))


def mode() -> int:
    # A file with two names changes only if both can be found, and the even sequences start with one.
    return random.choice(MODES) | (0 if seed % 2 else 0o500)


CALLS: list[tuple[str, int, Callable[[], list[object]]]] = [
    ("openat", 14, lambda: [*at(), flags(), mode()]),
    ("mkdirat", 5, lambda: [*at(), mode()]),
    ("mkfifoat", 1, lambda: [*at(), mode()]),
    ("symlinkat", 2, lambda: [name(), *at()]),
    ("linkat", 3, lambda: [*at(), *at(), random.choice([0, 0x400])]),
    ("linkat", 1, lambda: [CWD, b"/proc/self/fd/%d" % held(), *at(), 0x400]),
    ("unlinkat", 6, lambda: [*at(), random.choice([0, 0, 0x200])]),
    ("renameat2", 7, lambda: [*at(), *at(), random.choice([0, 0, 0, 1, 2])]),
    ("fchmodat", 2, lambda: [*at(), mode(), 0]),
    ("fchmod", 1, lambda: [held(), mode()]),
    ("fchownat", 1, lambda: [*at(), -1, random.choice([os.getgid(), 4242]), random.choice([0, 0x100])]),
    ("utimensat", 1, lambda: [*at(), times(), random.choice([0, 0x100])]),
    ("futimens", 1, lambda: [held(), times()]),
    ("truncate", 1, lambda: [name(), ctypes.c_long(random.randrange(-1, 20))]),
    ("setxattr", 1, lambda: [name(), b"user.a", b"value", ctypes.c_size_t(5), random.randrange(3)]),
    ("fsetxattr", 1, lambda: [held(), b"user.b", b"value", ctypes.c_size_t(5), 0]),
    ("lremovexattr", 1, lambda: [name(), b"user.a"]),
    ("write", 4, lambda: [held(), b"some text", ctypes.c_size_t(random.randrange(1, 10))]),
    ("umask", 1, lambda: [random.choice([0, 0o22, 0o77])]),
    ("fchdir", 1, lambda: [held()]),
]


def is_folder(start: int, path: bytes) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(path, dir_fd=start).st_mode)
    except OSError:
        return False


def can_list(folder: str) -> bool:
    return os.access(folder, os.R_OK | os.X_OK) and all(
        can_list(entry.path) for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False)
    )


def step(area: str) -> str:
    call, _, arguments = random.choices(CALLS, [weight for _, weight, _ in CALLS])[0]
    given = arguments()
    # A folder moves only if all that it holds can be judged.
    if call == "renameat2" and (is_folder(*given[:2]) or is_folder(*given[2:4])) and not can_list(area):
        return "left out"
    result: int = getattr(LIBC, call)(*given)
    outcome = errno.errorcode[ctypes.get_errno()] if result < 0 else str(result)
    if call == "openat" and result >= 0:
        # The broker opens the file that it has judged, so there is no symlink left not to follow.
        status = fcntl.fcntl(result, fcntl.F_GETFL) & ~os.O_NOFOLLOW
        outcome += f" {status:o} {fcntl.fcntl(result, fcntl.F_GETFD)} {os.fstat(result).st_mode:o}"
        descriptors.append(result)
        if len(descriptors) > 6:
            os.close(descriptors.pop(random.randrange(7)))
    return f"{call}{[word for word in given if isinstance(word, (int, bytes))]} = {outcome}"


def tree(path: str) -> Iterator[str]:
    found = os.lstat(path)
    facts: list[object] = [os.path.relpath(path), f"{found.st_mode:o}", found.st_nlink, min(found.st_mtime, 100)]
    if stat.S_ISLNK(found.st_mode):
        facts.append(os.readlink(path))
    elif not stat.S_ISFIFO(found.st_mode):
        os.chmod(path, 0o700)
        facts.append(sorted(os.listxattr(path)))
    if stat.S_ISREG(found.st_mode):
        with open(path, "rb") as file:
            facts.append(file.read())
    yield " ".join(map(str, facts))
    for entry in sorted(os.listdir(path)) if stat.S_ISDIR(found.st_mode) else []:
        yield from tree(f"{path}/{entry}")


# A session inherits no descriptor, and the control must get the same numbers.
os.closerange(3, 1024)
top: str = os.getcwd()
for seed in range(int(sys.argv[1])):
    random.seed(seed)
    os.umask(0o22)
    os.makedirs(f"{top}/{seed}", exist_ok=True)
    os.chdir(f"{top}/{seed}")
    for number in range(120):
        print(seed, number, step(f"{top}/{seed}"))
    while descriptors:
        os.close(descriptors.pop())
    os.chdir(top)
    print(seed, *tree(str(seed)), sep=" | ")
