"""An engine that says what it is told to, for replies and timings that a real model cannot be made to give."""

import contextlib
import functools
import itertools
import re
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace

from jgdn.engine.engine import Engine
from jgdn.engine.results import Logprobs, Update
from jgdn.errors import RequestError
from jgdn.model.vision_config import VisionConfig
from jgdn.schedule.stats import Stats
from jgdn.text.builder import RequestBuilder
from jgdn.text.images import ImageReader
from jgdn.text.tokenizer import Tokenizer
from serve import batch
from serve.app import main, serving
from serve.settings import Settings
from tests.checkpoints import write_tokenizer
from tests.pictures import PAD, SETTINGS, VIDEO_PAD, add_image_files
from tests.serve.process import Server
from tests.text.demo import TOKENIZER


@functools.lru_cache(1)  # the `n` replies of a request share a prompt
def _read(tokenizer, prompt):
    ids = memoryview(prompt).cast("i").tolist()
    return ids, tokenizer.decode(ids)


class ScriptedEngine(Engine):
    """Answers with `script` and an end token, `run` tokens a step. With ignore_eos it says it again and again.

    Only the model and its scheduler are replaced. `script` is text, or a function from the prompt's text to that.
    A token that the request's grammar does not allow ends the request with an error.
    """

    def __init__(
        self, script="one two three", run=3, step_seconds=0.001, context=2**22, tokenizer=TOKENIZER, **building
    ):
        self.script, self.run, self.step_seconds = script, run, step_seconds
        self.end_tokens, self.max_model_len, self.max_num_seqs = (tokenizer.end_token,), context, 32
        self.running, self.submitted, self.closed = {}, [], False
        self._loop = SimpleNamespace(
            submit=self._add, cancel=lambda request: self.running.pop(request, None), error=None
        )
        self._connect(
            RequestBuilder(tokenizer, context, tokenizer._backend.get_vocab_size(), self.end_tokens, **building)
        )
        threading.Thread(target=self._step_for_ever, daemon=True).start()

    @property
    def prompt(self):
        """The text of the last one."""
        return self.tokenizer.decode(self.submitted[-1].prompt)

    def stats(self):
        return Stats(running=len(self.running))

    def close(self):
        self.closed = True
        self._close_client()

    def _add(self, output):
        request = output.request
        prompt, text = _read(self.tokenizer, request.tokens.astype("int32").tobytes())
        self.submitted.append(
            SimpleNamespace(prompt=prompt, params=request.params, constraint=output.constraint, images=request.images)
        )
        script = self.script if isinstance(self.script, str) else self.script(text)
        self.running[output.request] = output, self._updates(output, self.tokenizer.encode(script))

    def _updates(self, output, script):
        params, run = output.request.params, []
        tokens = itertools.cycle(script) if params.ignore_eos else iter([*script, self.tokenizer.end_token])
        score = Logprobs(-1.0, tuple((id, float("-inf")) for id in range(params.logprobs or 0)))
        if params.prompt_logprobs is not None:
            top = tuple((id, -2.0) for id in range(params.prompt_logprobs))
            output.prompt_logprobs += [replace(score, top=top)] * (output.request.prompt_length - 1)
        while True:
            room = output.request.limit - output.request.length
            taken, run = run, list(itertools.islice(tokens, min(self.run, room)))
            if output.constraint:
                masks = output.constraint.masks(taken, [tuple(run[:end]) for end in range(1, len(run))])
                while not masks.done():
                    yield None
                for mask, token in zip(masks.result(), run, strict=True):
                    if not int(mask[token // 32]) >> token % 32 & 1:
                        raise RequestError(f"The grammar does not allow {self.tokenizer.decode([token])!r}.")
            yield output.take(run, len(run) - 1, None if params.logprobs is None else [score] * len(run), len(run) - 1)

    def _step_for_ever(self):
        while not self.closed:
            time.sleep(self.step_seconds)
            for request, (output, updates) in list(self.running.items()):
                try:
                    update = next(updates)
                except Exception as error:
                    update = Update((), output.usage(), error=error)
                if update:
                    if update.finish_reason or update.error:
                        self.running.pop(request, None)
                    output.sink(update)


def seeing_engine(folder, most_images=999, allowed=None, **options) -> ScriptedEngine:
    """One that takes images, sized as `tests.pictures` says. Its tokenizer is written into `folder`."""
    write_tokenizer(folder)
    add_image_files(folder, SETTINGS)
    config = VisionConfig(patch_size=SETTINGS["patch_size"], image_token_id=PAD, video_token_id=VIDEO_PAD)
    config = config.with_bounds(SETTINGS, "settings")
    return ScriptedEngine(tokenizer=Tokenizer(folder), images=ImageReader(config, most_images, allowed), **options)


@contextlib.contextmanager
def scripted_server(engine: ScriptedEngine, **settings) -> Iterator[Server]:
    with engine, serving(engine, Settings(**{"model_names": ("demo",), "shutdown_timeout": 0.1, **settings})) as url:
        yield Server(url, key=next(iter(settings.get("api_keys", ())), None))


def _as_told(prompt):
    told = re.search(r"<say (\d+) times>(.*)</say>", prompt, re.DOTALL)
    return told[2] * int(told[1]) if told else "one two three"


if __name__ == "__main__":  # the server's own command, around a model that says what each prompt tells it to
    import jgdn.engine.engine

    jgdn.engine.engine.Engine = lambda model, **_: ScriptedEngine(_as_told, 200, 0.002, 262_144, Tokenizer(model))
    batch.main(sys.argv[2:]) if sys.argv[1] == "run-batch" else main()
