"""Servers that stand for hosts outside a session. Each appends what it was asked to a log, a line for each request."""

import base64
import http.server
import select
import socket
import socketserver
import ssl
import sys
import urllib.parse

kind, address, port, log, *rest = sys.argv[1:]


def note(line: str) -> None:
    with open(log, "a") as file:
        file.write(line + "\n")


def splice(one: socket.socket, other: socket.socket) -> None:
    while True:
        for source in select.select([one, other], [], [])[0]:
            data = source.recv(1 << 16)
            if not data:
                return
            (other if source is one else one).sendall(data)


class Web(http.server.SimpleHTTPRequestHandler):
    """Serves the files of a folder, and echoes a request to /echo."""

    protocol_version = "HTTP/1.1"

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments, directory=rest[0])

    def log_message(self, *_: object) -> None:
        pass

    def body(self) -> bytes:
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        whole = b""
        while size := int(self.rfile.readline().strip() or b"0", 16):
            whole += self.rfile.read(size + 2)[:size]
        self.rfile.readline()
        return whole

    def do_GET(self) -> None:
        asked = f"{self.requestline} {self.headers.items()} {self.body()[-4096:]!r}"
        note(asked)
        if "upgrade" in self.headers:
            self.wfile.write(b"HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\n")
            self.wfile.write(self.rfile.readline())
        elif self.path.endswith("/moved"):
            self.wfile.write(b"HTTP/1.1 307 Moved\r\nlocation: /v1/echo\r\ncontent-length: 0\r\n\r\n")
        elif "/echo" in self.path:
            self.wfile.write(f"HTTP/1.1 200 OK\r\ncontent-length: {len(asked)}\r\n\r\n{asked}".encode())
        else:
            super().do_GET()

    do_POST = do_GET


class Proxy(Web):
    """Sends every request on to the port that it names, at the address rest[0]."""

    def do_CONNECT(self) -> None:
        login = base64.b64decode(self.headers.get("proxy-authorization", " ").split(" ")[1]).decode()
        note(f"{self.requestline} {login}")
        url = urllib.parse.urlsplit(self.path if "://" in self.path else "//" + self.path)
        outside = socket.create_connection((rest[0], url.port or 80))
        if self.command == "CONNECT":
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            outside.sendall(f"GET {url.path} HTTP/1.1\r\nconnection: close\r\n\r\n".encode())
        splice(self.connection, outside)
        self.close_connection = True

    do_GET = do_CONNECT


class Tls(socketserver.BaseRequestHandler):
    """Ends TLS with the key and certificate in rest[0], in front of the plain server at rest[1]."""

    def handle(self) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(rest[0])
        context.sni_callback = lambda _, name, __: note(str(name))
        host, inner = rest[1].split(":")
        splice(context.wrap_socket(self.request, server_side=True), socket.create_connection((host, int(inner))))


class Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128


server = Server((address, int(port)), {"web": Web, "proxy": Proxy, "tls": Tls}[kind])
open(log, "w").close()
server.serve_forever()
