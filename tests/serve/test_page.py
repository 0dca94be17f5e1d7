"""The chat page, in Chromium, against a real server and scripted ones."""

import base64
import io
import json
import re
import shutil
import sys
from subprocess import PIPE, Popen
from urllib.parse import urlsplit

import pytest
from PIL import Image

from serve.app import serving
from serve.page.routes import MAX_MARKDOWN
from tests.pictures import data_url, file_of, picture
from tests.serve.conftest import FLAGS
from tests.serve.process import ROOT, Server, eventually, running_server
from tests.serve.scripted import ScriptedEngine, scripted_server, seeing_engine

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]

KEY, CONTEXT = "ключ-é", 2048
CHAT = "**/v1/chat/completions"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@pytest.fixture(scope="module")
def url():
    with running_server("demo", "--api-key", KEY, *FLAGS, "--max-model-len", str(CONTEXT), "--no-warmup") as server:
        yield server.url


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def tab(browser):
    errors = []
    with browser.new_context(viewport={"width": 800, "height": 500}) as context:
        context.on("weberror", lambda event: errors.append(event.error))
        context.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield context.new_page()
    assert not errors


@pytest.fixture
def locked_page(url, tab):
    tab.goto(url)
    return tab


@pytest.fixture
def engine(tab):
    """A scripted one, whose page `tab` shows."""
    engine = ScriptedEngine("Hm.</think>Hello there. ", context=CONTEXT)
    with scripted_server(engine) as server:
        tab.goto(server.url)
        expect(tab.locator("#model")).to_have_text("demo")
        yield engine


@pytest.fixture(scope="module")
def _seeing(tmp_path_factory):
    engine = seeing_engine(tmp_path_factory.mktemp("seeing"), most_images=4, context=CONTEXT)
    with scripted_server(engine) as server:
        yield engine, server.url


@pytest.fixture
def seeing(_seeing, tab):
    """A scripted engine that takes four images, whose page `tab` shows."""
    engine, url = _seeing
    tab.goto(url)
    expect(tab.locator("#model")).to_have_text("demo")
    return engine


@pytest.fixture
def page(locked_page):
    enter(locked_page, "API key", KEY)
    expect(locked_page.locator("#model")).to_have_text("demo")
    return locked_page


def enter(page, label, text):
    page.get_by_label(label).fill(text)
    page.get_by_label(label).press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def set_option(page, label, text):
    button(page, "Settings").click()
    page.get_by_label(label).fill(text)
    page.keyboard.press("Escape")


def settle(page):
    """Waits until the last reply has ended and is formatted."""
    expect(button(page, "Send")).to_be_enabled()
    expect(page.locator("article[aria-busy=true]")).to_have_count(0)


def choose(page, data, name="image.png"):
    count = page.locator("#attached img").count()
    with page.expect_file_chooser() as chooser:
        button(page, "Image").click()
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})
    expect(page.locator("#attached img")).to_have_count(count + 1)


def images_in(body):
    contents = [message["content"] for message in body["messages"] if isinstance(message["content"], list)]
    return [part["image_url"]["url"] for content in contents for part in content if "image_url" in part]


def chat_titles(page):
    button(page, "Chats").click()
    return page.locator("#chats .open")


def ask(page, text):
    """Send a message, wait for the reply to end, and give the request's body."""
    with page.expect_request(CHAT) as sent:
        enter(page, "Message", text)
    settle(page)
    return sent.value.post_data_json


def script_reply(page, *events):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    page.route(CHAT, lambda route: route.fulfill(body=body, content_type="text/event-stream"))


def test_it_asks_for_the_key_until_it_is_right(locked_page):
    expect(locked_page.get_by_text("needs an API key")).to_be_visible()
    enter(locked_page, "API key", "wrong")
    expect(locked_page.get_by_text("was refused")).to_be_visible()
    enter(locked_page, "API key", KEY)
    expect(locked_page.get_by_label("API key")).to_be_hidden()


def test_a_reply_is_shown_whole_with_its_thinking_folded_and_its_drafts_tinted(page, url):
    body = ask(page, "Return the length of a list.")
    whole = Server(url).call("/v1/chat/completions", body | {"stream": False}, {"X-Api-Key": KEY.encode()}).json
    message, usage = whole["choices"][0]["message"], whole["usage"]

    code = re.search(r"```\w*\n(.*?)```", message["content"], re.DOTALL)[1]
    assert page.locator(".answer pre").first.text_content() == code
    assert page.locator(".thought").text_content() == message["reasoning"]
    expect(page.locator(".thought")).to_be_hidden()
    page.locator("summary").click()
    expect(page.locator(".thought")).to_be_visible()
    expect(page.locator(".speed")).to_have_text(re.compile(rf"^{usage['completion_tokens']} tokens · \d+ tokens/s"))

    colours = page.locator("article .drafted").evaluate_all("all => all.map(e => getComputedStyle(e).backgroundColor)")
    assert "rgba(0, 0, 0, 0)" not in colours
    assert 0 < len(colours) <= usage["completion_tokens_details"]["accepted_prediction_tokens"]

    button(page, "Settings").click()
    page.get_by_label("Tint").uncheck()
    expect(page.locator("article .drafted").first).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.get_by_label("Max tokens").fill("8")
    page.get_by_label("Think").uncheck()
    assert ask(page, "Again.")["messages"][1]["content"] == message["content"]
    expect(page.locator("details").last).to_be_hidden()
    expect(page.locator(".status").last).to_have_text("Cut off at Max tokens.")
    page.get_by_role("button", name="New chat").click()
    assert len(ask(page, "Hello")["messages"]) == 1


def test_the_untouched_page_gets_a_reply_on_a_small_context(page):
    ask(page, "hi")
    expect(page.locator(".thought")).not_to_be_empty()
    expect(page.locator("article .error")).to_be_empty()


def test_a_wait_shows_then_text_as_it_comes_and_a_stopped_reply_says_so(tab, engine):
    engine.script, engine.step_seconds, held = "a " * 1500, 0.05, []
    tab.route(CHAT, lambda route: held.append(route))
    enter(tab, "Message", "Go on.")
    expect(tab.get_by_role("status")).to_contain_text("Waiting")
    eventually(lambda: tab.wait_for_timeout(10) or held)[0].continue_()
    expect(tab.locator(".thought")).to_contain_text("a a")
    expect(tab.get_by_role("status")).to_be_empty()
    tab.get_by_role("button", name="Stop").click()
    expect(tab.get_by_role("status")).to_contain_text("Stopped")
    expect(tab.get_by_label("Message")).to_be_focused()
    expect(tab.locator("article .error")).to_be_empty()
    eventually(lambda: not engine.running)


def test_a_double_click_on_send_sends_once_and_stops_nothing(tab, engine):
    engine.step_seconds = 0.1
    tab.get_by_label("Message").fill("Hi")
    tab.get_by_role("button", name="Send").dblclick(delay=30)
    expect(tab.locator(".answer")).to_have_text("Hello there.")
    expect(tab.get_by_role("status")).to_be_empty()
    assert len(engine.submitted) == 1


def test_a_reload_keeps_the_conversation_the_draft_and_a_reply_under_way(tab, engine):
    ask(tab, "One")
    engine.script, engine.step_seconds = "a " * 1500, 0.05
    enter(tab, "Message", "Two")
    expect(tab.locator(".thought").last).to_contain_text("a a")
    tab.get_by_label("Message").fill("Three")
    tab.reload()
    expect(tab.locator(".question")).to_have_text(["One", "Two"])
    expect(tab.locator(".answer").first).to_have_text("Hello there.")
    expect(tab.get_by_role("status").last).to_contain_text("Stopped")
    expect(tab.get_by_label("Message")).to_have_value("Three")
    engine.script = "b"
    assert [message["content"] for message in ask(tab, "Three")["messages"]] == [
        "One",
        "Hello there. ",
        "Two",
        "",
        "Three",
    ]
    tab.get_by_role("button", name="New chat").click()
    tab.reload()
    expect(tab.locator("#model")).to_have_text("demo")
    expect(tab.locator("article")).to_have_count(0)


def test_a_full_context_is_explained(tab, engine):
    engine.script, engine.run = "</think>" + "a " * CONTEXT, 200
    ask(tab, "Go on.")
    expect(tab.get_by_role("status")).to_contain_text(f"filled the model's context of {CONTEXT} tokens")
    expect(tab.get_by_role("status")).to_be_in_viewport(ratio=0.99)
    ask(tab, "More.")
    expect(tab.locator("article .error").last).to_contain_text("start a new chat")


def test_a_message_that_is_too_long_is_kept_and_its_error_is_in_view(page):
    text = "A long line.\n" * 1000
    ask(page, text)
    expect(page.locator("article .error")).to_contain_text("Shorten the message")
    expect(page.locator("article .error")).to_be_in_viewport(ratio=0.99)
    expect(page.get_by_label("Message")).to_have_value(text)


def test_a_server_that_is_down_is_called_so_and_no_key_is_blamed(tab):
    with scripted_server(ScriptedEngine(), api_keys=(KEY,)) as server:
        tab.goto(server.url)
        expect(tab.get_by_text("needs an API key")).to_be_visible()
    enter(tab, "API key", KEY)
    expect(tab.locator("#refusal")).to_contain_text("cannot be reached")
    ask(tab, "Hello")
    expect(tab.locator("article .error")).to_contain_text("cannot be reached")
    expect(tab.locator("article .error")).to_be_in_viewport(ratio=0.99)
    expect(tab.get_by_label("Message")).to_have_value("Hello")


LEFT_EDGES = """(element, words) => words.map(word => {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), range = new Range();
    while (!walker.nextNode().data.includes(word));
    range.setStart(walker.currentNode, walker.currentNode.data.indexOf(word));
    range.setEnd(walker.currentNode, range.startOffset + 1);
    return range.getBoundingClientRect().left;
})"""


def test_each_line_is_laid_out_in_its_own_direction(tab, engine):
    text = "مرحبا X عالم\nY شكرا Z"
    engine.script = f"</think>{text}"
    ask(tab, text)
    for part in (".question", ".answer"):
        first, middle, last, start, end = tab.locator(part).evaluate(LEFT_EDGES, ["ح", "X", "ع", "Y", "Z"])
        assert first > middle > last and start < end


def test_markup_stays_text_whoever_writes_it(page):
    deltas = [{"reasoning": MARKUP}, {"content": MARKUP}]
    script_reply(page, *({"choices": [{"delta": d, "drafted": False}]} for d in deltas), {"error": {"message": MARKUP}})
    ask(page, MARKUP)
    for part in ("question", "thought", "answer", "error"):
        expect(page.locator(f"article .{part}")).to_have_text(MARKUP)
    expect(page.locator("img, b")).to_have_count(0)


def test_a_refusal_is_shown_and_the_message_can_be_sent_again(page):
    set_option(page, "Max tokens", "5000")
    ask(page, "Hello")
    expect(page.locator("article .error")).to_contain_text("lower Max tokens")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    set_option(page, "Max tokens", "4")
    assert len(ask(page, "Hello")["messages"]) == 1


def test_a_setting_that_is_not_valid_is_named_by_its_label(tab, engine):
    set_option(tab, "Max tokens", "0")
    enter(tab, "Message", "Hello")
    expect(tab.get_by_label("Max tokens")).to_be_focused()
    assert not engine.submitted
    tab.get_by_label("Max tokens").fill("")
    tab.get_by_label("Temperature").fill("1e9")
    ask(tab, "Hello")
    expect(tab.locator("article .error")).to_have_text(re.compile("^The server does not take this Temperature"))


def test_a_reply_that_the_server_caps_does_not_blame_the_context(tab):
    with scripted_server(ScriptedEngine("a " * 100, context=CONTEXT, max_new_tokens=20)) as server:
        tab.goto(server.url)
        for limit in ("", "50"):
            set_option(tab, "Max tokens", limit)
            ask(tab, "Go on.")
            expect(tab.locator(".status").last).to_contain_text(
                "at 20 tokens, the longest reply that this server gives"
            )


@pytest.mark.parametrize("root_path", ["/llm", ""], ids=["root-path", "stripped-by-a-proxy"])
def test_it_works_under_a_path_prefix_even_without_a_final_slash(tab, root_path):
    def strip_prefix(route):
        path = urlsplit(route.request.url).path
        if not f"{path}/".startswith("/llm/"):
            return route.fulfill(status=404)
        route.fulfill(response=route.fetch(url=server.url + (path.removeprefix("/llm") or "/")))

    with scripted_server(ScriptedEngine("</think>**Bold**"), api_keys=("secret",), root_path=root_path) as server:
        if not root_path:
            tab.route("**", strip_prefix)
        tab.goto(f"{server.url}/llm")
        enter(tab, "API key", "secret")
        expect(tab.locator("#model")).to_have_text("demo")
        ask(tab, "Hello")
        tab.reload()
        assert tab.url == f"{server.url}/llm/"
        expect(tab.locator(".answer strong")).to_have_text("Bold")


# Markdown

CODE = f'def f(x):\n\n    return "<b>" * x  # {"long " * 60}'
MARKDOWN = f"""## Title

Some **bold**, `code` and a [link](https://example.com/a).

3. three
4. four
   - nested

```python
{CODE}
```

| a | b |
|---|--:|
| 1 | 2 |

> The end."""


def test_markdown_is_formatted_as_it_streams_and_is_the_same_after_a_reload(tab, engine):
    engine.script, engine.step_seconds = f"</think>{MARKDOWN}" + " More." * 40, 0.03
    enter(tab, "Message", "Show me.")
    expect(tab.locator("article[aria-busy=true] h2")).to_have_text("Title")
    settle(tab)
    answer = tab.locator(".answer")
    texts = {"strong": "bold", "p code": "code", "ol[start='3'] ul": "nested", "td[align=right]": "2"}
    for selector, text in texts.items():
        expect(answer.locator(selector)).to_have_text(text)
    expect(answer.get_by_role("link")).to_have_attribute("href", "https://example.com/a")
    assert answer.locator("pre").text_content() == f"{CODE}\n"
    streamed = answer.inner_html()
    tab.reload()
    eventually(lambda: answer.inner_html() == streamed, 20)


def test_the_tint_stays_on_the_drafted_text_in_formatted_markdown(tab, engine):
    pieces = ["# a", " a", "\n\n**a", " b**", " a\n```\na\n", "a", "\n```"]
    script_reply(tab, *({"choices": [{"delta": {"content": p}, "drafted": i % 2 == 1}]} for i, p in enumerate(pieces)))
    ask(tab, "Go on.")
    tinted = tab.locator(".answer").evaluate(
        "e => [...e.querySelectorAll('.drafted')].map(e => e.parentNode.innerHTML)"
    )
    assert tinted == [
        text.replace("[", '<span class="drafted">').replace("]", "</span>") for text in ("a[ a]", "a[ b]", "a\n[a]\n")
    ]


@pytest.mark.parametrize("secure", [True, False], ids=["localhost", "plain-http"])
def test_a_code_block_scrolls_and_is_copied(tab, engine, secure):
    if not secure:
        tab.evaluate("delete Navigator.prototype.clipboard")
    engine.script = f"</think>{MARKDOWN}"
    ask(tab, "Show me.")
    assert tab.locator("pre").evaluate("e => (e.scrollLeft = 100, e.scrollLeft)") == 100
    assert tab.locator("main").evaluate("e => e.scrollWidth == e.clientWidth")
    for name, text in (("Copy code", CODE), ("Copy reply", MARKDOWN)):
        button(tab, name).click()
        expect(button(tab, name)).to_have_text("Copied")
        tab.get_by_label("Message").clear()
        tab.keyboard.press("ControlOrMeta+V")
        expect(tab.get_by_label("Message")).to_have_value(text)


def test_nothing_in_a_reply_runs_or_loads(tab, engine):
    requests, probe = [], f"{tab.url}probe"
    tab.on("request", lambda request: requests.append(urlsplit(request.url).path))
    html = [MARKUP, "<script>document.title=1</script>", f'<iframe src="{probe}"></iframe>', "<style>*{top:0}</style>"]
    links = [
        "javascript:document.title=1",
        "JaVa&#115;cript:1",
        "data:text/html,x",
        "data:image/png;base64,AA",
        "/probe",
    ]
    lines = [*html, *(f"[a]({link}) ![b]({link}) <{link}>" for link in links), f"![photo]({probe})", f"```{MARKUP}\nx"]
    engine.script = "</think>" + "\n\n".join(lines)
    ask(tab, "Go on.")
    tags = tab.locator(".answer *").evaluate_all("all => all.map(e => e.localName)")
    assert set(tags) == {"p", "span", "a", "figure", "figcaption", "button", "pre"}
    assert tab.locator(".answer a").evaluate_all("all => all.map(a => [a.text, a.href])") == [["photo", probe]]
    assert all(line in tab.locator(".answer").text_content() for line in html)
    assert set(requests) == {"/v1/chat/completions", "/page/markdown"} and tab.title() == "jgdn"


def test_a_long_reply_is_sent_for_formatting_about_once(tab, engine):
    sizes = []
    tab.on("request", lambda sent: sent.url.endswith("markdown") and sizes.append(len(sent.post_data_json["text"])))
    engine.script, engine.run, engine.step_seconds = "</think>" + "A **b** c.\n\n" * 200, 20, 0.04
    ask(tab, "Go on.")
    expect(tab.locator(".answer strong")).to_have_count(200)
    assert len(sizes) > 4 and sum(sizes) < len(engine.script) + 40 * len(sizes)


def test_long_code_and_thinking_are_laid_out_in_chunks_that_do_not_show(tab, engine):
    lines = "A line of text.\n\n" * 125 + "End"
    engine.script, engine.run = f"{lines}</think>```\n{lines}\n```", 100
    ask(tab, "Go on.")
    tab.locator("summary").click()
    for part in map(tab.locator, (".thought", "pre")):
        expect(part.locator(".chunk")).to_have_count(3)
        assert part.evaluate("e => (getSelection().selectAllChildren(e), `${getSelection()}`.trim())") == lines
        heights = "e => [e.offsetHeight, (e.textContent += '', e.offsetHeight)]"
        chunked, whole = part.evaluate(heights)
        assert chunked == whole


def test_a_reply_beyond_one_request_is_formatted_and_a_block_beyond_it_is_kept(tab, engine):
    paragraph, code = "**b** " + "a" * (MAX_MARKDOWN // 3), "x\n" * 20 + "y" * MAX_MARKDOWN
    text = f"{paragraph}\n\n" * 4 + f"```\n{code}"
    script_reply(tab, {"choices": [{"delta": {"content": text}, "drafted": False}]})
    tab.locator("main").evaluate("e => e.hidden = true")  # laying it out would take seconds
    ask(tab, "Go on.")
    expect(tab.locator(".answer strong")).to_have_count(4)
    assert tab.locator("pre").text_content() == code


def test_the_page_follows_a_reply_until_the_reader_scrolls_up(tab, engine):
    engine.script, engine.step_seconds, pane = "</think>" + "a\n" * 900, 0.02, tab.locator("main")
    enter(tab, "Message", "Go on.")
    eventually(lambda: pane.evaluate("e => e.scrollTop") > 300)
    height = pane.evaluate("e => (e.scrollTop = 0, e.scrollHeight)")
    eventually(lambda: pane.evaluate("e => e.scrollHeight") > height + 300)
    assert pane.evaluate("e => e.scrollTop") == 0


# Keeping chats


SLOW_SERVER = """
from tests.serve.scripted import ScriptedEngine, scripted_server
with scripted_server(ScriptedEngine("Word. " * 9999, step_seconds=0.05)) as server:
    input(server.url + "\\n")
"""


def test_a_reply_that_the_server_dies_in_is_kept_and_can_be_tried_again(tab):
    with Popen([sys.executable, "-c", SLOW_SERVER], cwd=ROOT, stdin=PIPE, stdout=PIPE, text=True) as server:
        tab.goto(url := server.stdout.readline().strip())
        tab.get_by_label("Think").uncheck()
        enter(tab, "Message", "Go on.")
        expect(tab.locator(".answer")).to_contain_text("Word. Word.")
        server.kill()
        expect(tab.locator("article .error")).to_contain_text("connection to the server was lost")
    partial = tab.locator(".answer").text_content().strip()
    button(tab, "Try again").click()
    expect(tab.locator("article .error")).to_contain_text("cannot be reached")
    with tab.expect_event("load"), pytest.raises(playwright.Error, match="ERR_CONNECTION_REFUSED"):
        tab.reload()

    with ScriptedEngine("Whole.") as engine, serving(engine, port=urlsplit(url).port):
        tab.goto(url)
        expect(tab.locator(".answer")).to_have_text(partial)
        button(tab, "Try again").click()
        expect(tab.locator(".answer")).to_have_text("Whole.")
        expect(chat_titles(tab)).to_have_count(1)


def test_a_reload_keeps_a_small_image_and_a_photo_of_4_mb_sent_or_not(tab, seeing):
    small, photo, unsent = file_of(picture(40, 24)), file_of(picture(1250, 1200)), file_of(picture(1250, 1200, seed=1))
    assert len(photo) > 4e6
    for data in (small, photo):
        choose(tab, data)
        ask(tab, "What?")
    choose(tab, unsent)
    eventually(lambda: tab.evaluate(STORED_IMAGES) == 3)
    tab.reload()
    widths = "all => all.map(image => image.naturalWidth)"
    eventually(lambda: tab.locator("img").evaluate_all(widths) == [40, 1250, 1250])
    assert images_in(ask(tab, "Sure?")) == [data_url(data) for data in (small, photo, unsent)]


STORED_IMAGES = """() => new Promise(done => indexedDB.open("jgdn /").onsuccess = ({ target }) => {
  target.result.transaction("images").objectStore("images").count().onsuccess = event => done(event.target.result);
})"""


def test_two_tabs_keep_their_own_chats_even_if_they_start_from_one(tab, engine):
    ask(tab, "Shared")
    other = tab.context.new_page()
    other.goto(tab.url)
    expect(other.locator("#model")).to_have_text("demo")
    expect(other.locator("article")).to_have_count(0)
    chat_titles(other).click()
    expect(other.locator(".question")).to_have_text(["Shared"])
    for page, text in ((tab, "Left"), (other, "Right")):
        ask(page, text)
    for page, text in ((tab, "Left"), (other, "Right")):
        page.reload()
        expect(page.locator(".question")).to_have_text(["Shared", text])
    other.close()
    expect(titles := chat_titles(tab)).to_have_count(2)
    titles.first.click()
    expect(tab.locator(".question")).to_have_text(["Shared", "Right"])


def test_new_chat_can_be_undone_at_once_or_later(tab, engine):
    ask(tab, "One")
    engine.script, engine.step_seconds = "a " * 1500, 0.05
    enter(tab, "Message", "Two")
    expect(tab.locator(".thought").last).to_contain_text("a a")
    tab.get_by_label("Message").fill("Draft")
    for undo in (lambda: button(tab, "Undo").click(), lambda: tab.reload() and chat_titles(tab).last.click()):
        button(tab, "New chat").click()
        expect(tab.locator("article")).to_have_count(0)
        expect(tab.get_by_label("Message")).to_have_value("Draft")
        undo()
        expect(tab.locator(".question")).to_have_text(["One", "Two"])
        expect(tab.locator(".thought").last).to_contain_text("a a")
    eventually(lambda: not engine.running)


def test_deleting_a_chat_deletes_its_images_and_can_be_undone(tab, seeing):
    choose(tab, file_of(picture(40, 24)))
    ask(tab, "Secret")
    expect(titles := chat_titles(tab)).to_have_text(["Secret"])
    button(tab, "Delete Secret").click()
    expect(titles).to_have_count(0)
    assert tab.evaluate(STORED_IMAGES) == 0 and "Secret" not in tab.evaluate("JSON.stringify(sessionStorage)")
    button(tab, "Undo").click()
    expect(tab.locator(".question")).to_have_text(["Secret"])
    assert tab.evaluate(STORED_IMAGES) == 1


@pytest.mark.parametrize("broken", ["IDBFactory.prototype.open", "Storage.prototype.setItem"])
def test_the_text_survives_a_reload_with_either_storage_out_of_order(tab, engine, broken):
    """IndexedDB may be off, and sessionStorage has room for only a few megabytes."""
    tab.add_init_script(f"""{{
      const real = {broken};
      {broken} = function (name, value) {{
        if (value === 1 || value.includes("turns")) throw new DOMException("", "QuotaExceededError");
        return real.call(this, name, value);
      }};
    }}""")
    tab.reload()
    expect(tab.locator("#model")).to_have_text("demo")
    ask(tab, "One")
    expect(tab.get_by_text("storage is full or off")).to_be_visible(visible="IDB" in broken)
    tab.reload()
    expect(tab.locator(".answer")).to_have_text("Hello there.")


# The message box


@pytest.mark.parametrize("width", [320, 390])
def test_on_a_phone_the_box_is_wide_and_grows_and_nothing_overflows(browser, tab, engine, width):
    engine.script = f"</think>{MARKDOWN}"
    with browser.new_page(viewport={"width": width, "height": 640}, is_mobile=True, has_touch=True) as phone:
        phone.goto(tab.url)
        expect(phone.locator("#model")).to_have_text("demo")
        box, heights = phone.get_by_label("Message"), []
        for lines in (1, 4, 100):
            box.fill("\n".join(["line"] * lines))
            heights.append(box.bounding_box()["height"])
        assert box.bounding_box()["width"] > 0.85 * width and 2 * heights[0] < heights[1] < heights[2] < 320
        enter(phone, "Message", "Hi")
        expect(box).to_have_value("Hi\n")
        button(phone, "Send").tap()
        expect(phone.locator("table")).to_be_visible()
        assert box.bounding_box()["height"] == heights[0]
        expect(button(phone, "Send")).to_be_in_viewport(ratio=1)
        assert phone.locator("html, main").evaluate_all("all => all.map(e => e.scrollWidth)") == [width, width]


def test_the_box_has_the_focus_after_send(tab, engine):
    tab.get_by_label("Message").fill("Hi")
    button(tab, "Send").click()
    expect(tab.locator(".answer")).to_have_text("Hello there.")
    expect(tab.get_by_label("Message")).to_be_focused()


CONFIRM_WORD = """(field, safari) => {
  const enter = new KeyboardEvent("keydown", { key: "Enter", keyCode: 229, isComposing: !safari, cancelable: true });
  const end = new CompositionEvent("compositionend", { data: "你好" });
  for (const event of safari ? [end, enter] : [enter, end]) field.dispatchEvent(event);
}"""


def test_the_enter_that_confirms_a_word_does_not_send(tab, engine):
    tab.get_by_label("Message").fill("你好")
    for safari in (False, True):
        tab.get_by_label("Message").evaluate(CONFIRM_WORD, safari)
    tab.keyboard.type("!")
    tab.keyboard.press("Enter")
    expect(tab.locator(".question")).to_have_text(["你好!"])


# Images

HAND_OVER = """(target, [how, bytes, type]) => {
  const data = new DataTransfer();
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  data.items.add(new File([new Uint8Array(bytes)], "a file", { type }));
  return target.dispatchEvent(how === "paste" ? new ClipboardEvent(how, options) : new DragEvent(how, options));
}"""


def test_an_image_is_chosen_pasted_or_dropped_and_stays_in_the_conversation(tab, seeing):
    chosen, pasted, dropped = picture(40, 24), picture(16, 48), picture(16, 16)
    choose(tab, file_of(chosen), f"{MARKUP}.png")
    tab.get_by_label("Message").evaluate(HAND_OVER, ["paste", list(file_of(pasted)), "image/png"])
    for how in ("dragover", "drop"):  # unless both are cancelled, the browser leaves the page for the file
        assert not tab.locator("main").evaluate(HAND_OVER, [how, list(file_of(dropped)), "image/png"])
    tab.locator("main").evaluate(HAND_OVER, ["drop", [1], "application/zip"])
    expect(tab.locator("#notice")).to_contain_text("“a file” cannot be read as an image")
    expect(tab.locator("#attached img")).to_have_count(3)
    first = ask(tab, "Which?")
    assert images_in(first) == [data_url(chosen), data_url(pasted), data_url(dropped)]
    assert [(image.rows, image.columns) for _, image in seeing.submitted[-1].images.placed] == [(3, 5), (6, 2), (2, 2)]

    tab.reload()
    expect(tab.locator("article img")).to_have_count(3)
    expect(tab.locator("#attached img")).to_have_count(0)
    assert ask(tab, "Sure?")["messages"][0] == first["messages"][0]


def test_a_refused_image_is_named_can_be_removed_and_blocks_nothing(tab, seeing):
    good = file_of(picture(40, 24))
    for data, name in ((good, "good.png"), (b"no image", "bad.png"), (good, "spare.png")):
        choose(tab, data, name)
    ask(tab, "What?")
    expect(tab.locator("article .error")).to_have_text(re.compile("^“bad.png” was refused. The image is not a PNG"))
    expect(tab.locator("#attached .thumbnail", has_text="Left out")).to_have_attribute("title", "bad.png")
    expect(button(tab, "Remove bad.png")).to_have_text("×")
    button(tab, "Remove spare.png").click()
    assert images_in(ask(tab, "What?")) == [data_url(good)]
    expect(tab.locator("article .error")).to_have_text([""])

    for index in range(5):
        choose(tab, good, f"{index}.png")
    ask(tab, "These?")
    expect(tab.locator("article .error").last).to_contain_text("4 images at most. Send again to go on without it")
    assert len(images_in(ask(tab, "These?"))) == 5 and len(seeing.submitted[-1].images.placed) == 4
    expect(tab.locator("article").last).to_contain_text("The model was not shown some earlier images.")


def test_a_model_without_a_vision_tower_says_so_and_goes_on(tab, engine):
    for _ in range(2):
        choose(tab, file_of(picture(40, 24)))
    ask(tab, "What?")
    expect(tab.locator("article .error")).to_contain_text("This model does not read images.")
    ask(tab, "What?")
    expect(tab.locator(".answer")).to_have_text("Hello there.")


def test_photos_are_scaled_down_to_fit_a_limit_on_the_body(tab, seeing):
    limit, bodies = 2**18, []

    def proxy(route):
        bodies.append(route.request.post_data)
        route.fulfill(status=413, body="<h1>Too large</h1>") if len(bodies[-1]) > limit else route.continue_()

    tab.route(CHAT, proxy)
    for seed in range(3):
        choose(tab, file_of(picture(2000, 125, seed)))
        ask(tab, "What?")
        expect(tab.locator(".thought, .answer").last).to_have_text("one two three")
    expect(tab.locator(".status").last).to_contain_text("Images were sent at 1024 pixels at most")
    sent = [
        Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in images_in(json.loads(bodies[-1]))
    ]
    assert [image.size for image in sent] == [(1024, 64)] * 3

    limit = 100
    ask(tab, "And?")
    expect(tab.locator("article .error").last).to_contain_text("remove an image, or start a new chat")
    expect(tab.get_by_label("Message")).to_have_value("And?")
