"""A batch's two files, in OpenAI's format: reading the requests, and writing results so that a run can resume.

A result's `id` is a digest of its input line and of the model, which is how a later run knows its own output. Lines are
indexed in a temporary database on disk, so memory does not grow with the batch.
"""

import fcntl
import hashlib
import io
import json
import os
import shutil
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from jgdn.errors import RequestError, refusal, validate
from serve.api.errors import HttpError
from serve.api.protocol import MAX_BODY_BYTES, Json, in_ascii, parse_body, to_json
from serve.api.routes import COMPUTING, GENERATING

_PREFIX = "batch_req_"
_RESULT_START = b'{"id":"' + _PREFIX.encode()
_SCHEMA = """
    CREATE TABLE lines (number INTEGER PRIMARY KEY, id TEXT UNIQUE, custom_id BLOB, text BLOB, fault TEXT);
    CREATE INDEX by_custom_id ON lines (custom_id);
    CREATE TABLE results (number INTEGER PRIMARY KEY, position INTEGER);
"""


class _Request(msgspec.Struct):
    custom_id: str | int
    url: str
    body: Json
    method: Literal["POST", "post"] = "POST"


class _Result(msgspec.Struct):
    id: str
    custom_id: str | int | None
    error: Json | None


@dataclass(frozen=True)
class Line:
    """A line of the input that is not blank."""

    number: int  # from 1, as an editor shows it
    id: str
    custom_id: bytes  # as JSON
    text: bytes
    fault: str | None  # why it is not a request

    def request(self) -> tuple[str, Json]:
        """Its route and its body."""
        fields = parse_body(self.text)
        return fields["url"], fields["body"]


class BatchFiles:
    """The input's lines, and the output file, which stays locked until `close`. Errors are ValueError or OSError."""

    def __init__(self, source: Path, destination: Path, model_identity: str) -> None:
        self._db = sqlite3.connect("")  # a temporary file that no kill can leave behind
        self._db.executescript(_SCHEMA)
        self.total = self.kept = self.failed = 0  # lines; those that an earlier run answered; errors in this one
        self.first_error = ""
        self._read_input(source, model_identity.encode())
        self._resumable = destination.is_file() or not destination.exists()  # and not a pipe or a terminal
        self._path = destination.resolve() if self._resumable else destination
        self._output: BinaryIO = self._path.open("ab")
        if self._resumable:
            self._lock(self._output, self._path)
            self._read_output()
            self._rewrite()

    def unanswered(self) -> Iterator[Line]:
        query = "SELECT * FROM lines WHERE number > ? AND number NOT IN (SELECT number FROM results) ORDER BY 1 LIMIT 1"
        last = 0
        while row := self._db.execute(query, [last]).fetchone():
            last = row[0]
            yield Line(*row)

    def write(self, line: Line, status: int | None = None, body: bytes = b"null") -> None:
        """Appends a line's result: this response, or with no status its `fault`."""
        response = status and {"status_code": status, "request_id": line.id, "body": msgspec.Raw(body)}
        error = None
        if status != 200:
            cause = msgspec.json.decode(body)["error"] if status else {"code": "invalid_line", "message": line.fault}
            error = {name: cause.get(name) for name in ("code", "message", "param")} | {"line": line.number}
            self.failed += 1
            self.first_error = self.first_error or f"line {line.number}: {cause['message']!a:.500}"
        result = {"id": _PREFIX + line.id, "custom_id": msgspec.Raw(line.custom_id), "response": response}
        self._record(line.number, self._output.tell() if self._resumable else 0)
        self._output.write(in_ascii(to_json(result | {"error": error})) + b"\n")
        self._output.flush()

    def close(self) -> None:
        """Puts the results in the input's order."""
        if self._resumable:
            self._rewrite()
        self._output.close()
        self._db.close()

    def _read_input(self, source: Path, identity: bytes) -> None:
        for number, text in _numbered_lines(source):
            custom_id, fault = _check(text)
            earlier = "SELECT number FROM lines WHERE custom_id = ? AND fault IS NULL"
            if not fault and (first := self._db.execute(earlier, [custom_id]).fetchone()):
                fault = f"Line {first[0]} has the same custom_id."
            # Only a bad line can come twice. The others keep their ids when lines are added or moved.
            id = hashlib.sha256(b"%s\n%d\n%s" % (identity, number if fault else 0, text)).hexdigest()[:32]
            row = number, id, custom_id, b"" if fault else text, fault
            self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?)", row)
            self.total += 1
        if not self._db.execute("SELECT 1 FROM lines WHERE fault IS NULL").fetchone():
            first = self._db.execute("SELECT number, fault FROM lines ORDER BY 1").fetchone()
            cause = f" Line {first[0]}: {first[1].rstrip('.')}." if first else ""
            advice = "Each line must be one JSON object. For an array, use jq -c '.[]'."
            raise ValueError(f"{source} has no requests.{cause} {advice}")

    def _read_output(self) -> None:
        """Finds the answers of earlier runs. Their errors and a torn last line are left out, and so are tried again."""
        position, any_result, any_ours = 0, False, False
        with self._path.open("rb") as file:
            for data in file:
                start, position = position, position + len(data)
                try:
                    result = msgspec.json.decode(data, type=_Result)
                except ValueError:
                    begun = data.rstrip(b"\0")[: len(_RESULT_START)]  # a power cut can leave zeros
                    if data.isspace() or (not data.endswith(b"\n") and _RESULT_START.startswith(begun)):
                        continue
                    raise self._foreign() from None
                query = "SELECT number FROM lines WHERE id = ?"
                found = self._db.execute(query, [result.id.removeprefix(_PREFIX)]).fetchone()
                any_result, any_ours = True, any_ours or bool(found)
                if not result.id.startswith(_PREFIX) or not (found or result.error):  # a bad line may have been mended
                    raise self._foreign()
                if not result.error:
                    self._record(found[0], start)
        if any_result and not any_ours:
            raise self._foreign()
        (self.kept,) = self._db.execute("SELECT count(*) FROM results").fetchone()

    def _record(self, number: int, position: int) -> None:
        self._db.execute("REPLACE INTO results VALUES (?, ?)", [number, position])

    def _rewrite(self) -> None:
        """Replaces the output with the recorded results in order, in one step that a kill cannot tear."""
        temporary = self._path.with_name(f".{self._path.name}.tmp")
        temporary.unlink(missing_ok=True)
        ordered = open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        self._lock(ordered, temporary)
        with self._path.open("rb") as old:
            for number, position in self._db.execute("SELECT number, position FROM results ORDER BY number"):
                self._db.execute("UPDATE results SET position = ? WHERE number = ?", [ordered.tell(), number])
                old.seek(position)
                ordered.write(old.readline().strip() + b"\n")
        ordered.flush()
        os.fsync(ordered.fileno())
        shutil.copymode(self._path, temporary)
        temporary.replace(self._path)
        self._output.close()
        self._output = ordered

    def _lock(self, file: BinaryIO, path: Path) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = os.path.samestat(os.fstat(file.fileno()), path.stat())  # or its writer has just replaced it
        except BlockingIOError:
            ours = False
        if not ours:
            raise ValueError(f"Another run is writing {self._path}.")

    def _foreign(self) -> ValueError:
        return ValueError(
            f"{self._path} holds something other than results of these lines from this model and its settings. "
            "It has not been changed. Name another output, or delete it."
        )


def _numbered_lines(source: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, in UTF-8. One that is far too long for a body is cut short."""
    with source.open("rb") as file:
        encoding, number = json.detect_encoding(file.peek(4)[:4]), 0
        lines = io.TextIOWrapper(file, encoding, "surrogateescape")
        try:
            while line := lines.readline(2 * MAX_BODY_BYTES):
                rest = line
                while rest and not rest.endswith("\n"):
                    rest = lines.readline(2**20)
                number += 1
                if text := line.strip().removeprefix("\ufeff"):  # joined files have a byte order mark each
                    yield number, text.encode(errors="surrogateescape")
        except UnicodeError as error:
            raise ValueError(f"{source} is not valid {encoding} after line {number}: {error}") from None


def _check(text: bytes) -> tuple[bytes, str | None]:
    """A line's custom_id as JSON, and why the line is not a request, if it is not."""
    fields: Json = {}
    try:
        if len(text) > MAX_BODY_BYTES:
            raise RequestError(f"The line is larger than {MAX_BODY_BYTES // 2**20} MiB.")
        text.decode()
        request: _Request = validate(fields := parse_body(text), _Request)
        if request.url not in (routes := (*GENERATING, *COMPUTING)):
            raise refusal("url", f"one of {', '.join(routes)}", request.url)
        fault = None
    except UnicodeDecodeError:
        fault = "The line is not UTF-8 text. Save the file as UTF-8, and uncompressed."
    except (RequestError, HttpError) as error:
        fault = str(error).replace("The body", "The line", 1)
    custom_id = fields.get("custom_id")
    return to_json(custom_id if type(custom_id) in (str, int) else None), fault
