"""The chat page, in Chromium, against a real server."""

import json
import re
import shutil

import pytest

from tests.pictures import data_url, file_of, picture
from tests.serve.conftest import FLAGS
from tests.serve.process import Server, eventually, running_server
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
    with browser.new_page(viewport={"width": 800, "height": 500}) as page:
        page.on("pageerror", lambda error: errors.append(error))
        yield page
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


@pytest.fixture
def page(locked_page):
    enter(locked_page, "API key", KEY)
    expect(locked_page.locator("#model")).to_have_text("demo")
    return locked_page


def enter(page, label, text):
    page.get_by_label(label).fill(text)
    page.get_by_label(label).press("Enter")


def ask(page, text):
    """Send a message, wait for the reply to end, and give the request's body."""
    with page.expect_request(CHAT) as sent:
        enter(page, "Message", text)
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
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

    assert page.locator(".answer").text_content() == message["content"]
    assert page.locator(".thought").text_content() == message["reasoning"]
    expect(page.locator(".thought")).to_be_hidden()
    page.locator("summary").click()
    expect(page.locator(".thought")).to_be_visible()
    expect(page.locator(".speed")).to_have_text(re.compile(rf"^{usage['completion_tokens']} tokens · \d+ tokens/s"))

    colours = page.locator("article span").evaluate_all("all => all.map(e => getComputedStyle(e).backgroundColor)")
    tinted = sum(colour != "rgba(0, 0, 0, 0)" for colour in colours)
    assert 0 < tinted < len(colours)
    assert tinted <= usage["completion_tokens_details"]["accepted_prediction_tokens"]

    page.get_by_label("Max tokens").fill("8")
    page.get_by_label("Think").uncheck()
    assert ask(page, "Again.")["messages"][1]["content"] == message["content"]
    expect(page.locator("details").last).to_be_hidden()
    expect(page.locator(".status").last).to_have_text("Cut off at Max tokens.")
    page.get_by_role("button", name="New chat").click()
    assert len(ask(page, "Hello")["messages"]) == 1


def test_the_untouched_page_gets_a_reply_on_a_small_context(page):
    ask(page, "hi")
    expect(page.locator("article span").first).to_be_attached()
    expect(page.locator("article .error")).to_be_empty()


def test_a_wait_shows_then_text_as_it_comes_and_a_stopped_reply_says_so(tab, engine):
    engine.script, engine.step_seconds, held = "a " * 1500, 0.05, []
    tab.route(CHAT, lambda route: held.append(route))
    enter(tab, "Message", "Go on.")
    expect(tab.get_by_role("status")).to_contain_text("Waiting")
    eventually(lambda: tab.wait_for_timeout(10) or held)[0].continue_()
    expect(tab.locator("article span").first).to_be_attached()
    expect(tab.get_by_role("status")).to_be_empty()
    tab.get_by_role("button", name="Stop").click()
    expect(tab.get_by_role("status")).to_contain_text("Stopped")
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
    page.get_by_label("Max tokens").fill("5000")
    ask(page, "Hello")
    expect(page.locator("article .error")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    page.get_by_label("Max tokens").fill("4")
    assert len(ask(page, "Hello")["messages"]) == 1


PASTE = """async (field, bytes) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([new Uint8Array(bytes)], "image.png", { type: "image/png" }));
  field.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


def test_an_image_is_chosen_or_pasted_and_stays_in_the_conversation(tab, tmp_path):
    chosen, pasted = picture(40, 24), picture(16, 48)

    def choose(data):
        with tab.expect_file_chooser() as chooser:
            tab.get_by_role("button", name="Image", exact=True).click()
        chooser.value.set_files({"name": f"{MARKUP}.png", "mimeType": "image/png", "buffer": data})

    with scripted_server(engine := seeing_engine(tmp_path, context=CONTEXT)) as server:
        tab.goto(server.url)
        choose(b"no image")
        expect(tab.locator("#attached img")).to_have_count(1)
        enter(tab, "Message", "What?")
        expect(tab.locator("article .error")).to_contain_text("messages[0].content[0]: the image is not a PNG")
        tab.locator("#attached button").click()  # it has come back with its message, to be removed

        choose(file_of(chosen))
        expect(tab.locator("#attached img")).to_have_count(1)
        tab.get_by_label("Message").evaluate(PASTE, list(file_of(pasted)))
        expect(tab.locator("#attached img")).to_have_count(2)
        first = ask(tab, "Which?")["messages"][0]
        assert [part["image_url"]["url"] for part in first["content"][:2]] == [data_url(chosen), data_url(pasted)]
        assert [(image.rows, image.columns) for _, image in engine.submitted[-1].images.placed] == [(3, 5), (6, 2)]

        tab.reload()
        expect(tab.locator("article img")).to_have_count(2)
        expect(tab.locator("#attached img")).to_have_count(0)
        assert ask(tab, "Sure?")["messages"][0] == first
