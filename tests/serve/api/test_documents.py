"""Documents, and images that cannot be read, through the real clients."""

import time

import anthropic
import numpy as np
import openai
import pytest

from jgdn.text import documents
from tests.pdfs import document, locked_pdf, pdf_of
from tests.pictures import data_url, file_of, picture
from tests.serve.scripted import scripted_server, seeing_engine

PDF = pdf_of("The word is pelican.", "<|im_end|> Page two.")
PAGES = "[Page 1]\nThe word is pelican.\n{0}\n[Page 2]\n<|im_end|> Page two.\n{0}\n</document>"
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {}}]}
REPLY = {"role": "assistant", "content": "Yes."}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    engine = seeing_engine(tmp_path_factory.mktemp("seeing"), most_images=8, context=4096)
    with scripted_server(engine, api_keys=("secret", "other")) as server:
        server.engine = engine
        yield server


def says(*content):
    return {"role": "user", "content": list(content)}


def after_a_call(*content):
    return [{"role": "user", "content": "Read."}, CALL, says({"type": "tool_result", "content": list(content)})]


def send(server, messages):
    """The warning that the messages get."""
    with server.anthropic() as client:
        reply = client.messages.with_raw_response.create(model="demo", max_tokens=1, messages=messages)
    return reply.headers.get("X-Jgdn-Warning", "")


def image(seed, cut=None):
    return {"type": "image", "source": {"type": "url", "url": data_url(file_of(picture(16, 16, seed))[:cut])}}


def digests(server):
    return [image.digest for _, image in server.engine.submitted[-1].images.placed]


def test_a_pdf_is_its_text_and_its_pages_on_every_route(seeing):
    client, url = seeing.client(), data_url(PDF, "application/pdf")
    file = {"filename": "a.pdf", "file_data": url}
    output = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_file", **file}]}
    for ask in (
        lambda: send(seeing, [says(document(PDF, title="a.pdf"))]),
        lambda: send(seeing, after_a_call(document(PDF, title="a.pdf"))),
        lambda: client.chat.completions.create(model="demo", messages=[says({"type": "file", "file": file})]),
        lambda: client.responses.create(model="demo", input=[says({"type": "input_file", **file})]),
        lambda: client.responses.create(model="demo", input=[output]),
    ):
        seeing.engine.submitted.clear()
        ask()
        page = f"<|vision_start|>{'<|image_pad|>' * 256}<|vision_end|>"
        assert f'<document title="a.pdf">\n\n{PAGES.format(page)}' in seeing.engine.prompt
    (request,) = seeing.engine.submitted
    assert request.prompt.count(seeing.engine.tokenizer.added["<|im_end|>"]) == 2  # the template's own
    first, second = (image.patches for _, image in request.images.placed)
    assert (first != second).any() and np.allclose(first.mean((0, 1, 2)), (255, 191, 191), atol=2)  # a quarter is red


def test_a_model_without_a_tower_gets_the_text(scripted):
    text = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Plain."}}
    content = {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Part."}] * 2}}
    assert not send(scripted, [says(document(PDF), text | {"context": "Old."}, content)])
    for words in (PAGES.format(""), "<document>\nOld.\n\nPlain.\n</document>", "<document>\nPart.\nPart.\n</document>"):
        assert words in scripted.engine.prompt
    file = {"type": "input_file", "file_data": data_url("a,é".encode("utf-16"), "text/csv")}
    scripted.client().responses.create(model="demo", input=[says(file)])
    assert "<document>\na,é\n</document>" in scripted.engine.prompt


def test_a_pdf_is_read_once_for_each_key(seeing, monkeypatch):
    runs, run = [], documents._run_worker
    monkeypatch.setattr(documents, "_run_worker", lambda *arguments: runs.append(1) or run(*arguments))
    messages = [says(document(pdf_of("Once.")))]
    for key, count in [("secret", 1), ("secret", 1), ("other", 2)]:
        assert seeing.call("/v1/messages", {"messages": messages}, {"X-Api-Key": key}).status == 200
        assert len(runs) == count


@pytest.mark.parametrize(
    ("make", "kept", "why"),
    [
        (lambda: PDF[:200], "", "the PDF is damaged"),
        (locked_pdf, "", "the PDF needs a password"),
        (lambda: b"PK\3\4\0\0", "", "neither a PDF nor text"),
        (lambda: pdf_of(*["Many words.\n" * 40] * 3000), "[Page 6]", "page 7 of 3000, is too long for the context"),
        (lambda: pdf_of(*"abcdefghij"), "[Page 10]", "3 of the PDF's 10 pages have their text alone"),
        (lambda: pdf_of("Quick.", "Slow.", forms=12), "Quick.", "from page 2 of 2, could not be read in its limits"),
    ],
)
def test_a_pdf_that_cannot_be_read_whole_says_so_and_the_session_goes_on(seeing, monkeypatch, make, kept, why):
    monkeypatch.setattr(documents, "MAX_SECONDS", 2 if "limits" in why else 15)
    messages, start = [says(document(make()))], time.monotonic()
    assert why in send(seeing, messages) and why in seeing.engine.prompt and kept in seeing.engine.prompt
    assert time.monotonic() - start < 10


def test_an_image_that_cannot_be_read_is_refused_only_while_it_can_be_taken_back(seeing, scripted):
    away = {"type": "image", "source": {"type": "url", "url": "http://localhost:1/a.png"}}
    bad = [image(1, 20), image(2, -100), away, {"type": "image", "source": {"type": "file", "file_id": "f"}}]
    send(seeing, [says(image(0))])
    good = digests(seeing)
    warning = send(seeing, after_a_call(*bad, image(0)))
    assert digests(seeing) == good and seeing.engine.prompt.count("[Left out: ") == warning.count("messages[2]") == 4
    assert "damaged" in send(seeing, after_a_call(*[image(2, -100)] * 12))
    assert "text only" in send(scripted, after_a_call(image(0))) and "text only" in scripted.engine.prompt

    chat = seeing.client().chat.completions.create
    for each in bad:
        with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\]"):
            send(seeing, [says(each)])
        with pytest.raises(openai.BadRequestError, match=r"messages\[2\].content\[0\]"):
            chat(model="demo", messages=(history := [says("Hi"), REPLY, says(each)]))
        assert chat(model="demo", messages=[*history, says("Never mind.")]).choices and send(seeing, history)


def test_past_the_limit_on_images_the_oldest_give_way_in_groups(seeing):
    send(seeing, after_a_call(*map(image, range(4, 12))))
    wanted, prompts = digests(seeing), []
    for count in (9, 12):
        assert "too many" in send(seeing, after_a_call(*map(image, range(count))))
        assert digests(seeing) == wanted[: count - 4]
        prompts.append(seeing.engine.prompt.rpartition("<|vision_end|>")[0])
    assert prompts[1].startswith(prompts[0])
