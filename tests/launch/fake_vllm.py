"""`vllm serve`, as far as a launcher can tell: it has a child, answers /health, and notes what befalls it."""

import http.server
import os
import signal
import subprocess
import sys
from pathlib import Path


def note(text):
    with Path("events").open("a") as events:
        print(text, file=events)


class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        note("healthy")


def leave(number, _):
    note(f"{signal.Signals(number).name} {'after' if Path('saved').exists() else 'before'} the save")
    sys.exit()


signal.signal(signal.SIGTERM, signal.SIG_IGN)  # for the child, which only SIGKILL ends
child = subprocess.Popen(["sleep", "100"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
signal.signal(signal.SIGTERM, leave)
signal.signal(signal.SIGINT, leave)
note(f"started {os.getpid()} {child.pid}")
if "--broken" in sys.argv:
    sys.exit("no room for the cache")
address = sys.argv[sys.argv.index("--host") + 1], int(sys.argv[sys.argv.index("--port") + 1])
http.server.HTTPServer(address, Health).serve_forever()
