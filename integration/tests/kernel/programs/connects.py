"""Connects in every way that programs do, and prints what came of it. Port 81 serves, 82 and 8080 refuse, 83 is full."""

import errno
import select
import socket
import sys


def name(number):
    return errno.errorcode.get(number, "connected")


def without_blocking(host, port):
    with socket.socket() as client:
        client.setblocking(False)
        address = (socket.gethostbyname(host), port)
        result = client.connect_ex(address)
        if result == errno.EINPROGRESS:
            is_settled = select.select([], [client], [], 0.3)[1]
            # Some programs ask for the error by connecting again.
            result = client.connect_ex(address)
            assert is_settled or result == errno.EALREADY
        return name(0 if result == errno.EISCONN else result)


def blocking(host, port, timeout=None):
    try:
        with socket.create_connection((host, port), timeout) as client:
            client.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return client.makefile().read()[-6:-1]
    except OSError as error:
        return type(error).__name__


for host in sys.argv[1:]:
    for port in (80, 81, 82, 83, 8080):
        print(host, port, without_blocking(host, port), blocking(host, port, 0.3 if port == 83 else None))
for host in ("six.test", "two.test"):
    print(host, blocking(host, 81), blocking(host, 81, 30))
