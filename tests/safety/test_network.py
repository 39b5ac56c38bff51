"""A scan changes nothing remote, and a data set can still read from there."""

import http.server
import threading

import pytest

from safety.project import scan, write_script


@pytest.fixture
def store():
    class Store(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            server.seen.add(self.path)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_PUT = do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        server.seen = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


TALKS = """
import contextlib, http.client, socket, subprocess, threading
port = int(sys.argv[1])
def send(path, method="GET", over=None):
    connection = over or http.client.HTTPConnection("127.0.0.1", port)
    connection.request(method, path)
    connection.getresponse().read()
    return connection
def attempt(*arguments):
    with contextlib.suppress(OSError, http.client.HTTPException):
        send(*arguments)
def curl(path):
    subprocess.run(["curl", "-s", "--noproxy", "*", f"http://127.0.0.1:{port}{path}"])

class Remote:
    def __init__(self, name):
        self.name, self.rows = name, data(bad=5, n=8)
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        send(f"/{self.name}")
        curl(f"/{self.name}/program")
        return self.rows[index]

kept = send("/download")
attempt("/early-upload", "PUT")
curl("/early-program")
for name, workers in (("sample", 0), ("worker", 1)):
    for x, y in DataLoader(Remote(name), 4, num_workers=workers):
        step(x, y)
        attempt("/metrics", "POST")
attempt("/kept-open", "POST", kept)
thread = threading.Thread(target=attempt, args=("/thread", "POST"))
thread.start(), thread.join()
curl("/late-program")
send("/checkpoint", "POST")
"""


def test_only_the_setup_and_the_data_sets_reach_the_network(tmp_path, store):
    write_script(tmp_path, TALKS)
    status, result, found = scan(tmp_path, store.server_port)
    assert store.seen == {"/download", "/sample", "/sample/program", "/worker", "/worker/program"}
    assert (status, found) == (1, [5, 5])
    assert f"tried to reach 127.0.0.1:{store.server_port}" in result["unchecked"][0]
