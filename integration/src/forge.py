"""Stands for GitHub and for an OAuth server. It appends each request to a log, and passes the rest on to a model."""

import base64
import hashlib
import http.client
import http.server
import json
import os
import subprocess
import sys
import urllib.parse

port, log, repositories, model_port = sys.argv[1:]
token = os.environ["TOKEN"]
REPOSITORY = {
    "id": "R_app", "name": "app", "owner": {"login": "me"}, "viewerPermission": "WRITE", "hasIssuesEnabled": True,
    "defaultBranchRef": {"name": "main"}, "parent": None,
}
refresh_token = f"{token}-refresh"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_: object) -> None:
        pass

    def body(self) -> bytes:
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        pieces: list[bytes] = []
        while size := int(self.rfile.readline().strip(), 16):
            pieces.append(self.rfile.read(size + 2)[:size])
        self.rfile.readline()
        return b"".join(pieces)

    def answer(self, status: int, content: object, kind: str = "application/json") -> None:
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(data)))
        if status == 401:
            self.send_header("www-authenticate", 'Basic realm="forge"')
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self) -> None:
        body, login = self.body(), self.headers.get("authorization", "")
        if login.lower().startswith("basic "):
            login += " " + base64.b64decode(login[6:]).decode()
        with open(log, "a") as file:
            print(self.headers["host"], self.command, self.path, login, body[:300], file=file)
        if "upgrade" in self.headers:
            self.websocket(login)
        elif "echo" in self.path:
            self.answer(200, {"login": login, "version": self.request_version})
        elif self.path.endswith("/token"):
            self.refresh(body)
        elif self.headers["host"] not in ("github.com", "api.github.com"):
            model = http.client.HTTPConnection("127.0.0.1", int(model_port))
            model.request(self.command, self.path, body, {"authorization": login})
            reply = model.getresponse()
            self.answer(reply.status, reply.read(), reply.getheader("content-type", "text/plain"))
        elif not login.endswith(token) and "public" not in self.path:
            self.answer(401, {"message": "no login"})
        elif self.path == "/graphql":
            self.answer(200, {"data": graphql(json.loads(body))})
        elif self.headers["host"] == "api.github.com":
            self.answer(200, {"path": self.path, "head": {"temp_clone_token": "SHORTLIVED"}})
        else:
            self.git(body)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def websocket(self, login: str) -> None:
        digest = hashlib.sha1(f"{self.headers['sec-websocket-key']}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
        self.send_response(101)
        for name, value in [("upgrade", "websocket"), ("connection", "upgrade")]:
            self.send_header(name, value)
        self.send_header("sec-websocket-accept", base64.b64encode(digest).decode())
        self.end_headers()
        self.wfile.write(bytes([0x81, len(login)]) + login.encode())
        self.close_connection = True

    def refresh(self, body: bytes) -> None:
        """A refresh token works once, as Anthropic's does."""
        global refresh_token
        fields = json.loads(body) if body.startswith(b"{") else dict(urllib.parse.parse_qsl(body.decode()))
        if fields.get("refresh_token") != refresh_token:
            return self.answer(400, {"error": "invalid_grant"})
        refresh_token += "-next"
        issued = {"access_token": f"{token}-fresh", "refresh_token": refresh_token, "expires_in": 36000}
        self.answer(200, {**issued, "token_type": "Bearer", "scope": "user:inference user:profile"})

    def git(self, body: bytes) -> None:
        path, _, query = self.path.partition("?")
        variables = {
            "PATH": os.environ["PATH"], "GIT_PROJECT_ROOT": repositories, "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "me",
            "REQUEST_METHOD": self.command, "PATH_INFO": path, "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("content-type", ""), "GIT_PROTOCOL": self.headers.get("git-protocol", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("content-encoding", ""),
        }
        output = subprocess.run(["git", "http-backend"], input=body, env=variables, capture_output=True).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        fields = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        self.answer(int(fields.get("Status", "200")[:3]), content, fields.get("Content-Type", "text/plain"))


def graphql(request: dict) -> dict:
    query: str = request["query"]
    url = "https://github.com/me/app/pull/1"
    if "createPullRequest" in query:
        return {"createPullRequest": {"pullRequest": {"id": "PR_app", "url": url}}}
    if "addComment" in query:
        return {"addComment": {"commentEdge": {"node": {"url": f"{url}#comment"}}}}
    if "node(id" in query:
        return {"node": {"repository": {"nameWithOwner": "me/" + request["variables"]["id"].split("_")[1]}}}
    if "pullRequests(" in query:
        return {"repository": {"pullRequests": {"nodes": []}, "defaultBranchRef": {"name": "main"}}}
    if "pullRequest(" in query:
        found = {"id": "PR_app", "number": 1, "url": url, "title": "A title", "state": "OPEN", "mergeStateStatus": "CLEAN"}
        return {"repository": {"pullRequest": found}}
    if "repo_000" in query:
        return {"viewer": {"login": "me"}, "repo_000": REPOSITORY}
    return {"repository": REPOSITORY} if "repository(" in query else {}


server = http.server.ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)
open(log, "w").close()
server.serve_forever()
