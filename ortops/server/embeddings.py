"""/v1/embeddings, and /v1/rerank as Cohere and Jina have it."""

import asyncio
import base64
import secrets
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from ortops.server import limits, wire
from ortops.server.errors import bad_field, json_response
from ortops.server.fields import Fields, is_list_of
from ortops.server.sampling import Count
from ortops.server.service import Service


class _Encoded(Fields):
    prompt_name: str | None = None
    truncate: bool | None = None

    def job(self, service: Service, method: Literal["embed", "score"], texts: list[Any]) -> wire.Encode:
        truncates = service.truncates if self.truncate is None else self.truncate
        return wire.Encode(method, texts, self.prompt_name, truncates)


class _Embeddings(_Encoded):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    def texts(self) -> list[str]:
        texts = [self.input] if isinstance(self.input, str) else self.input
        if not is_list_of(texts, str):
            raise bad_field(
                "input",
                "is invalid: expected a text or a list of texts. Token ids are refused, as clients make them "
                "with OpenAI's tokenizer: in LangChain, pass check_embedding_ctx_length=False",
            )
        if len(texts) > limits.MOST_TEXTS:
            raise bad_field("input", f"has {len(texts)} texts, and the limit is {limits.MOST_TEXTS}")
        return list(texts)


class _Rerank(_Encoded):
    query: str
    documents: Annotated[list[Any], Field(min_length=1, max_length=limits.MOST_TEXTS)]
    top_n: Count | None = None
    return_documents: bool = True

    def texts(self) -> list[str]:
        texts = [x["text"] if isinstance(x, dict) and list(x) == ["text"] else x for x in self.documents]
        if not is_list_of(texts, str):
            raise bad_field("documents", 'is invalid: expected texts, or objects with a "text" alone')
        if len(self.query) * len(texts) > limits.MOST_JSON_BYTES:  # it is tokenised with each
            raise bad_field(
                "query", f"times the documents is past the limit of {limits.MOST_JSON_BYTES} characters"
            )
        return texts


def _usage(encoded: wire.Encoded) -> dict[str, int]:
    return {"prompt_tokens": encoded.tokens, "total_tokens": encoded.tokens}


async def embed(service: Service, request: Request) -> Response:
    fields = await _Embeddings.of_json(request)
    service.require(fields.model, "embed")
    encoded = await service.encode(fields.job(service, "embed", fields.texts()))
    if fields.dimensions not in (None, width := encoded.values.shape[1]):
        raise bad_field("dimensions", f"is {fields.dimensions}, and the model's embeddings have {width}")
    data = []
    for index, row in enumerate(encoded.values.astype("<f4")):
        values = row.tolist() if fields.encoding_format == "float" else base64.b64encode(row.tobytes())
        data.append({"object": "embedding", "index": index, "embedding": values})
        if index % 64 == 63:
            await asyncio.sleep(0)
    return json_response({"object": "list", "data": data, "model": service.name, "usage": _usage(encoded)})


async def rerank(service: Service, request: Request) -> Response:
    fields = await _Rerank.of_json(request)
    service.require(fields.model, "score")
    texts = fields.texts()
    encoded = await service.encode(fields.job(service, "score", [(fields.query, text) for text in texts]))
    logits = encoded.values.astype(np.float64)
    scores = np.exp(-np.logaddexp(0, -logits))
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if fields.return_documents else {})
        for index in np.argsort(-logits, kind="stable")[
            : min(fields.top_n or len(texts), len(texts))
        ].tolist()
    ]
    head = {"id": f"rerank-{secrets.token_hex(12)}", "model": service.name}
    return json_response(head | {"results": results, "usage": _usage(encoded)})
