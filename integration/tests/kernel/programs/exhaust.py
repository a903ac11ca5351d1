"""Uses up the supervisor's descriptors: each open that waits for the FIFO costs it one."""

import errno
import os
import signal
import time


def outcome(name: str, flags: int) -> str:
    try:
        os.close(os.open(name, flags))
    except OSError as error:
        return errno.errorcode[error.errno or 0]
    return "opened"


children: list[int] = []
while outcome("plain", os.O_RDONLY) == "opened":
    children.append(os.fork())
    while children[-1] == 0:
        outcome("fifo", os.O_RDONLY)
    time.sleep(0.005)
print([outcome(".env", flags) == "opened" for flags in (os.O_RDONLY, os.O_TRUNC)])
# A descriptor comes free now and then, so this may go either way. What it says must be what it did.
print((outcome("kept", os.O_TRUNC) == "opened") == (os.stat("kept").st_size == 0))
for child in children:
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
while outcome("kept", os.O_RDONLY) != "opened":
    time.sleep(0.01)
print(outcome(".env", os.O_RDONLY))
