"""Does an agent's kind of work without end: about 1,000 trapped calls for each line on stdin, which it then answers."""

import os
import socket
import subprocess
import sys


def edit(name: str, text: str) -> None:
    with open(f"{name}.tmp", "w") as file:
        file.write(text)
    os.chmod(f"{name}.tmp", 0o640)
    os.rename(f"{name}.tmp", name)


def talk() -> None:
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()


for turn, _ in enumerate(sys.stdin):
    for index in range(860):
        os.close(os.open(f"source/{index % 100}", os.O_RDONLY))
    for index in range(10):
        edit(f"source/{(turn + index) % 100}", f"{turn} {index}\n")
        os.mkdir(scratch := f"{os.environ['TMPDIR']}/{turn}-{index}")
        os.symlink(os.path.abspath(".env"), f"{scratch}/link")
        try:
            sys.exit(f"read {open(f'{scratch}/link').read()}")
        except PermissionError:
            os.unlink(f"{scratch}/link")
            os.rmdir(scratch)
    subprocess.run(["sh", "-c", f"cat source/0 | wc -c > sizes; test {turn}"], check=True)
    talk()
    print(turn, flush=True)
