"""`python bystander.py URL KEY` streams until it is ended, and prints the time at which each chunk came.

It is a process of its own, so that what holds up the test's threads is not counted against the server.
"""

import http.client
import json
import sys
import time
from urllib.parse import urlsplit

BODY = {"prompt": "import os\n", "max_tokens": 900, "ignore_eos": True, "temperature": 1.5, "stream": True}

if __name__ == "__main__":
    url, key = sys.argv[1:]
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
    while True:
        connection.request("POST", "/v1/completions", json.dumps(BODY), {"X-Api-Key": key})
        with connection.getresponse() as response:
            assert response.status == 200
            while data := response.read1():
                assert b'data: {"error"' not in data
                print(time.monotonic(), flush=True)
