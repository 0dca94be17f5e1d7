"""Images by URL, against a loopback server that stands for the web. The address is allowed, and its name is not."""

import http.server
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jgdn.text.image_files import MAX_FILE_BYTES
from serve import media, service
from tests.pictures import data_url, file_of, picture
from tests.serve.process import eventually
from tests.serve.scripted import scripted_server, seeing_engine
from tests.videos import encoded, frames

pytestmark = pytest.mark.slow
CHAT, IMAGE = "/v1/chat/completions", picture(40, 24)
VIDEO = encoded(frames(2))


class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["Host"].partition(":")[0], self.path))
        kind, _, rest = self.path[1:].partition("/")
        elsewhere = {"here": "/image", "away": f"http://localhost:{self.server.server_port}/image", "round": "/round"}
        if kind in (*elsewhere, "to"):
            self.send_response(302)
            self.send_header("Location", elsewhere.get(kind, rest))
        else:
            self.send_response(404 if kind == "absent" else 200)
        if kind == "promised":
            self.send_header("Content-Length", str(MAX_FILE_BYTES + 1))
        self.end_headers()
        try:
            self.wfile.write(file_of(IMAGE) if kind == "image" else VIDEO if kind == "video" else b"")
            while kind in ("endless", "slow"):
                self.wfile.write(bytes(2**20 if kind == "endless" else 1))
                time.sleep(0.05 * (kind == "slow"))
        except OSError:
            self.server.hung_up.append(kind)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        site.asked, site.hung_up, site.url = [], [], f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
        site.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("media")
    for name in ("allowed/a b.png", "allowed-not/secret.png"):
        (root / name).parent.mkdir()
        IMAGE.save(root / name)
    (root / "allowed/link.png").symlink_to(root / "allowed-not/secret.png")
    return root / "allowed"


@pytest.fixture(scope="module")
def server(folder):
    engine = seeing_engine(folder.parent, most_images=8, allowed=folder, context=4096)
    with scripted_server(engine, allowed_media_domains=("127.0.0.1",)) as server:
        server.engine = engine
        yield server


def chat(*urls, **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": parts}], **fields}


def refusal(server, *urls):
    reply = server.call(CHAT, chat(data_url(IMAGE), *urls))
    assert reply.status == 400 and reply.json["error"]["param"].startswith("messages[0].content[")
    return reply.json["error"]["message"]


def test_an_allowed_url_gives_what_the_data_does_on_every_route(server, site, folder):
    url = f"{site.url}/here"
    block = {"type": "tool_result", "content": [{"type": "image", "source": {"type": "url", "url": url}}]}
    output = {"type": "function_call_output", "output": [{"type": "input_image", "image_url": url}]}
    server.engine.submitted.clear()
    for path, body in [
        (CHAT, chat(data_url(IMAGE), f"{site.url}/image", url, (folder / "a b.png").as_uri())),
        ("/v1/messages", {"messages": [{"role": "user", "content": [block, *block["content"]]}]}),
        ("/v1/responses", {"input": [output]}),
    ]:
        assert server.call(path, body).status == 200
    digests = [image.digest for request in server.engine.submitted for _, image in request.images.placed]
    assert len(digests) == 7 and len(set(digests)) == 1


def test_a_videos_url_is_fetched_and_guarded_like_an_images(server, site, folder):
    def send(url):
        return server.call(
            CHAT, {"messages": [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": url}}]}]}
        )

    (folder / "clip.mp4").write_bytes(VIDEO)
    server.engine.submitted.clear()
    for url in (data_url(VIDEO, "video/mp4"), f"{site.url}/video", (folder / "clip.mp4").as_uri()):
        assert send(url).status == 200
    digests = [image.digest for request in server.engine.submitted for _, image in request.images.placed]
    assert len(digests) == 3 and len(set(digests)) == 1
    assert "--allowed-media-domains" in send(f"{site.url}/away").json["error"]["message"]
    assert "--allowed-local-media-path" in send((folder / "link.png").as_uri()).json["error"]["message"]


def test_by_default_nothing_is_fetched_or_read(site, folder, tmp_path):
    site.asked.clear()
    with scripted_server(seeing_engine(tmp_path)) as server:
        assert "--allowed-media-domains" in refusal(server, f"{site.url}/image")
        assert "--allowed-local-media-path" in refusal(server, (folder / "a b.png").as_uri())
    assert not site.asked


def test_no_other_host_is_asked_even_after_a_redirect(server, site, folder):
    site.asked.clear()
    for host in ("localhost", "127.0.0.1@localhost"):
        assert "is on 'localhost'" in refusal(server, f"http://{host}:{site.server_port}/image")
    assert "is redirected to 'localhost'" in refusal(server, f"{site.url}/away")
    assert "must start with" in refusal(server, f"{site.url}/to/{(folder / 'a b.png').as_uri()}")
    assert [(host, path[:4]) for host, path in site.asked] == [("127.0.0.1", "/awa"), ("127.0.0.1", "/to/")]
    assert "8 images at most" in refusal(server, *[f"{site.url}/image"] * 20) and len(site.asked) == 2 + 8


def test_no_file_outside_the_folder_is_read(server, folder):
    outside = folder.parent / "allowed-not/secret.png"
    for url in (outside.as_uri(), f"{folder.as_uri()}/%2E%2E/allowed-not/secret.png", f"{folder.as_uri()}/link.png"):
        assert "not under --allowed-local-media-path" in refusal(server, url)
    assert "there is no file" in refusal(server, folder.as_uri())
    assert "must start with" in refusal(server, str(folder / "a b.png"))
    part = {"type": "image", "path": str(folder / "a b.png")}  # as Python takes it
    assert server.call(CHAT, {"messages": [{"role": "user", "content": [part]}]}).status == 400


def test_a_download_is_bounded(server, site, monkeypatch):
    for path, why in [("absent", "404"), ("round", "more than 5 times"), ("promised", "32 MiB"), ("endless", "32 MiB")]:
        assert why in refusal(server, f"{site.url}/{path}")
    assert "could not be fetched" in refusal(server, "http://[")
    monkeypatch.setattr(media, "MAX_FETCHED_BYTES", 2 * len(file_of(IMAGE)))
    assert "in all" in refusal(server, *[f"{site.url}/image"] * 3)


def test_slow_downloads_end_and_hold_up_nobody(server, site, monkeypatch):
    monkeypatch.setattr(media, "FETCH_SECONDS", 3)
    site.asked.clear()
    with ThreadPoolExecutor(8) as pool:
        slow = [pool.submit(refusal, server, f"{site.url}/slow") for _ in range(8)]
        eventually(lambda: len(site.asked) == 8)
        assert server.call(CHAT, chat(data_url(IMAGE))).status == 200 and not any(each.done() for each in slow)
        assert all("within 3 seconds" in each.result() for each in slow)
    eventually(lambda: site.hung_up.count("slow") == 8)


def test_the_pixels_of_open_requests_are_bounded(server, monkeypatch):
    monkeypatch.setattr(service, "MAX_IMAGE_BYTES", 3 * 40 * 24)
    monkeypatch.setattr(server.engine, "step_seconds", 0.05)
    holder = server.open(CHAT, chat(data_url(IMAGE), ignore_eos=True))
    eventually(lambda: server.engine.running)
    assert server.call(CHAT, chat(data_url(IMAGE))).status == 429
    assert server.call(CHAT, {"messages": [{"role": "user", "content": "Hi"}]}).status == 200
    holder.close()
    eventually(lambda: server.call(CHAT, chat(data_url(IMAGE))).status == 200)


def test_images_that_overflow_the_context_are_refused_in_each_dialects_words(tmp_path):
    damaged = data_url(file_of(picture(128, 128))[:-500])  # so it was never decoded
    block = {"type": "image", "source": {"type": "url", "url": damaged}}
    with scripted_server(seeing_engine(tmp_path, context=200)) as server:
        assert server.call(CHAT, chat(damaged)).json["error"]["code"] == "context_length_exceeded"
        body = {"messages": [{"role": "user", "content": [block]}]}
        assert server.call("/v1/messages", body).json["error"]["message"].startswith("prompt is too long: 277 tokens")
        assert server.call("/v1/messages/count_tokens", body).json == {"input_tokens": 277}


def test_a_list_of_frames_has_the_rate_that_the_request_gives(server):
    url = data_url(IMAGE, "video/jpeg") + "," + data_url(IMAGE).partition(",")[2]
    part, rate = {"type": "input_video", "video_url": url}, {"media_io_kwargs": {"video": {"fps": 0.25}}}
    for path, key in [(CHAT, "messages"), ("/v1/responses", "input")]:
        assert server.call(path, {key: [{"role": "user", "content": [part]}], **rate}).status == 200
        assert "<2.0 seconds>" in server.engine.prompt
