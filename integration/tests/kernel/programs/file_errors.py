"""Tries each file call on awkward names, and prints every result and what is left."""

import errno
import itertools
import os
import shutil
import stat
from collections.abc import Callable

NAMES: list[str] = [
    *["file", "file/", "file/x", "dir", "dir/", "dir/.", "full", "full/..", "full/inner", "missing", "missing/"],
    *["missing/x", "link", "link/", "dirlink", "dirlink/", "dirlink/../file", "dangling", "loop", "", "n" * 300],
]
FLAGS: list[int] = [
    os.O_RDONLY,
    os.O_RDONLY | os.O_NOFOLLOW,
    os.O_WRONLY | os.O_TRUNC,
    os.O_WRONLY | os.O_CREAT,
    os.O_RDWR | os.O_CREAT | os.O_EXCL,
    os.O_WRONLY | os.O_TMPFILE,
]


def reset() -> None:
    shutil.rmtree("area", ignore_errors=True)
    os.makedirs("area/full/inner")
    os.mkdir("area/dir")
    with open("area/file", "w") as file:
        file.write("content")
    for name, target in [("link", "file"), ("dirlink", "dir"), ("dangling", "nowhere"), ("loop", "loop")]:
        os.symlink(target, f"area/{name}")


def state() -> list[str]:
    paths = [os.path.join(top, name) for top, folders, files in os.walk("area") for name in folders + files]
    found = [(path, os.lstat(path)) for path in sorted(paths)]
    return [f"{path} {s.st_mode:o} {s.st_size if stat.S_ISREG(s.st_mode) else ''}" for path, s in found]


def attempt(label: str, call: Callable[..., object], *names: str) -> None:
    try:
        call(*[name and f"area/{name}" for name in names])
    except OSError as error:
        print(label, names, errno.errorcode[error.errno or 0])
    else:
        print(label, names, sorted(set(state()) ^ pristine))
        reset()


reset()
pristine: set[str] = set(state())
for name in NAMES:
    for flags in FLAGS:
        attempt(f"open {flags:o}", lambda path, flags=flags: os.close(os.open(path, flags, 0o640)), name)
    for call in [os.mkdir, os.rmdir, os.unlink, os.mkfifo, os.utime]:
        attempt(call.__name__, call, name)
    attempt("symlink", lambda path: os.symlink("target", path), name)
    attempt("chmod", lambda path: os.chmod(path, 0o750), name)
    attempt("lchown", lambda path: os.lchown(path, -1, os.getgid()), name)
    attempt("truncate", lambda path: os.truncate(path, 2), name)
    attempt("setxattr", lambda path: os.setxattr(path, "user.a", b"b"), name)
for old, new in itertools.product(NAMES, repeat=2):
    attempt("rename", os.rename, old, new)
    attempt("link", os.link, old, new)
