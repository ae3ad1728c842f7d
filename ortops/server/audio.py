"""/v1/audio/transcriptions and /v1/audio/translations."""

import html
import io
from collections.abc import AsyncGenerator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ortops.frontend.transcript import clock
from ortops.server import limits, wire
from ortops.server.errors import bad_field, json_response
from ortops.server.fields import Fields
from ortops.server.service import EventStream, Generation, Service, event

_MOST_FIELDS = 32


class _Recording(Fields):
    neutral: ClassVar[Mapping[str, Any]] = {
        "timestamp_granularities[]": "segment",
        "chunking_strategy": "auto",
    }

    language: str | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: Annotated[float, Field(ge=0, le=1)] = 0.0
    stream: bool = False

    @property
    def is_timed(self) -> bool:
        return self.response_format not in ("json", "text")


async def _read_form(request: Request) -> tuple[_Recording, bytes]:
    async with request.form(max_files=1, max_fields=_MOST_FIELDS) as form:
        if not isinstance(file := form.get("file"), UploadFile):
            raise bad_field("file", "is missing: upload the audio in a multipart form")
        # A field that repeats is a list, and no field's neutral value is one.
        given = {name: ",".join(map(str, form.getlist(name))) or None for name in form if name != "file"}
        return _Recording.of(given, strict=False), await file.read()


def _subtitles(segments: list[dict[str, Any]], is_vtt: bool) -> str:
    cues = []
    for number, segment in enumerate(segments, 1):
        times = " --> ".join(clock(segment[name], "." if is_vtt else ",") for name in ("start", "end"))
        text = " ".join(segment["text"].split())
        cues.append(
            f"{times}\n{html.escape(text, False)}\n\n" if is_vtt else f"{number}\n{times}\n{text}\n\n"
        )
    return "WEBVTT\n\n" * is_vtt + "".join(cues)


async def _events(generation: Generation) -> AsyncGenerator[bytes, None]:
    text = ""
    async for pieces in generation.pieces():
        new = "".join(piece[2] for piece in pieces)
        if new := new if text else new.lstrip():
            text += new
            yield event({"type": "transcript.text.delta", "delta": new})
    yield event({"type": "transcript.text.done", "text": text})


async def transcribe(service: Service, request: Request, task: str) -> Response:
    fields, audio = await _read_form(request)
    service.require(fields.model, "transcribe")
    options: dict[str, Any] = {"temperature": fields.temperature, "return_timestamps": fields.is_timed}
    options |= {"max_audio_seconds": limits.MOST_AUDIO_SECONDS, "language": fields.language, "task": task}
    if not service.model.facts.is_multilingual and task == "transcribe":
        is_english = (fields.language or "en").lower() in ("en", "english")
        options |= {"task": None, "language": None if is_english else fields.language}
    job = wire.Generate([io.BytesIO(audio)], options, {"prompt 1": "file"})
    if fields.stream:
        if fields.is_timed:
            raise bad_field("stream", "needs the response_format json or text")
        return EventStream(service, job, _events)

    async with service.generate(job) as generation:
        pieces = [piece async for ready in generation.pieces() for piece in ready]
    text, finished = "".join(piece[2] for piece in pieces).strip(), generation.finished
    if fields.response_format == "text":
        return PlainTextResponse(text + "\n")
    if fields.response_format == "json":
        return json_response({"text": text, "usage": {"type": "duration", "seconds": finished.audio_seconds}})
    duration, found = finished.audio_seconds, (segment for piece in pieces for segment in piece[4])
    segments = [
        {"id": id, "start": min(start, duration), "end": min(end, duration), "text": words, "tokens": tokens}
        for id, (start, end, words, tokens) in enumerate(found)
    ]
    if fields.response_format != "verbose_json":
        return PlainTextResponse(_subtitles(segments, fields.response_format == "vtt"))
    facts = {"task": task, "language": finished.language or "english", "duration": duration}
    return json_response(facts | {"text": text, "segments": segments})
