"""A web service that counts its visits in Redis, which it finds by discovery."""

import base64
import json
import os
import socket
import ssl
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


def find_redis() -> tuple[str, int]:
    authority = base64.b64decode(os.environ["ALLOT_DISCOVERY_CA"]).decode()
    request = urllib.request.Request(
        os.environ["ALLOT_DISCOVERY_URL"] + "/services/redis",
        headers={"Authorization": "Bearer " + os.environ["ALLOT_DISCOVERY_TOKEN"]},
    )
    context = ssl.create_default_context(cadata=authority)
    with urllib.request.urlopen(request, context=context) as response:
        instance = json.load(response)[0]
    return instance["address"], instance["ports"][0]


def count_visit() -> bytes:
    password = Path(os.environ["ALLOT_SECRETS"], "password").read_text().strip()
    with socket.create_connection(find_redis()) as connection:
        connection.sendall(f"AUTH {password}\r\nINCR visits\r\n".encode())
        replies = connection.makefile("rb")
        return replies.readline() + replies.readline()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = count_visit()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("127.0.0.1", int(os.environ["ALLOT_PORT0"])), Handler).serve_forever()
