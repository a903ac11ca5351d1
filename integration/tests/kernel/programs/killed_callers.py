"""Kills processes in the middle of their calls: quick ones, ones that wait, and ones whose file is being saved."""

import os
import random
import signal
import sys
import time


def work(kind: int, number: int) -> None:
    if kind == 0:
        os.open("fifo", os.O_RDONLY)
    if kind == 1:
        os.truncate(f"large/{number % 4}", 2 << 20)
    if kind == 2:
        os.execv("/bin/sh", ["sh", "-c", "while :; do cat small/0 > /dev/null; done"])
    while True:
        with open(f"small/{number % 20}.new", "w") as file:
            file.write("changed")
        os.rename(f"small/{number % 20}.new", f"small/{number % 20}")


random.seed(1)
for number in range(int(sys.argv[1])):
    child: int = os.fork()
    if child == 0:
        work(number % 5, number)
    time.sleep(random.random() * 0.004)
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
