"""An engine that says what it is told to, for replies and timings that a real model cannot be made to give."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import jgdn
from jgdn.engine.results import Logprobs, Token, Update, Usage
from jgdn.schedule.sampling_params import SamplingParams
from jgdn.schedule.stats import Stats
from jgdn.text.detokenizer import Detokenizer
from jgdn.text.tokenizer import Tokenizer
from serve.app import serving
from serve.settings import Settings
from tests.serve.process import Server

DEMO = Path(jgdn.__file__).parent / "demo"
TOKENIZER = Tokenizer(DEMO)


class ScriptedEngine:
    """Answers every request with `script` and an end token, `run` tokens a step. With ignore_eos it says it again."""

    tokenizer, end_tokens, max_model_len = TOKENIZER, (TOKENIZER.end_token,), 2**22
    config = SimpleNamespace(vocab_size=TOKENIZER.size)
    error = None

    def __init__(self, script: str = "one two three", run: int = 3, step_seconds: float = 0.001) -> None:
        self.script, self.run, self.step_seconds = script, run, step_seconds
        self.running: dict[Iterator[Update], object] = {}
        self.submitted: list[SimpleNamespace] = []
        self.closed = False
        threading.Thread(target=self._loop, daemon=True).start()

    def params(self, **fields):
        return SamplingParams(**{name: value for name, value in fields.items() if value is not None})

    def check(self, prompt, params):
        pass

    def stats(self):
        return Stats(running=len(self.running))

    def submit(self, prompt, params, sink, constraint=None):
        self.submitted.append(SimpleNamespace(prompt=prompt, params=params, constraint=constraint))
        updates = self._updates(prompt, params, TOKENIZER.encode(self.script))
        self.running[updates] = sink
        return updates

    def cancel(self, request):
        self.running.pop(request, None)

    def _updates(self, prompt, params, script):
        text, count, reason = Detokenizer(TOKENIZER, params), 0, None
        while not reason:
            tokens = []
            while len(tokens) < self.run and not reason:
                ended = count == len(script) and not params.ignore_eos
                token = TOKENIZER.end_token if ended else script[count % len(script)]
                released, stopped = (text.flush(), True) if ended else text.push(token)
                count += 1
                reason = "stop" if stopped else "length" if count == params.max_tokens else None
                logprobs = None if params.logprobs is None else Logprobs(-1.0, ((0, float("-inf")),)[: params.logprobs])
                released += text.flush() if reason else ""
                tokens.append(Token(token, released, len(tokens) < self.run - 1, logprobs, reason))
            yield Update(tuple(tokens), Usage(len(prompt), 0, count, 0, 0, 0, 0.0), reason)

    def _loop(self):
        while not self.closed:
            time.sleep(self.step_seconds)
            for updates, sink in list(self.running.items()):
                update = next(updates)
                if update.finish_reason:
                    self.running.pop(updates, None)
                sink(update)


@contextlib.contextmanager
def scripted_server(engine: ScriptedEngine, **settings) -> Iterator[Server]:
    try:
        with serving(engine, Settings(**{"model_names": ("demo",), "shutdown_timeout": 0.1, **settings})) as url:
            yield Server(url, key=next(iter(settings.get("api_keys", ())), None))
    finally:
        engine.closed = True
