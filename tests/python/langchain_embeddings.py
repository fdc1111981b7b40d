"""Runs embeddings calls with LangChain. See tests/embeddings_clients.rs for the input and output format."""

import hashlib
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from langchain_openai import AzureOpenAIEmbeddings, OpenAIEmbeddings

import openai

# tiktoken names a cache file by the SHA-1 of its URL, and downloads it again if its SHA-256 differs.
ENCODING_URL = (
    b"https://openaipublic.blob.core.windows.net/encodings/cl100k_base.tiktoken"
)
ENCODING_SHA256 = "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"


def write_encoding_cache(node_modules: Path, cache_directory: Path) -> None:
    """Converts js-tiktoken's cl100k_base encoding, so that tiktoken needs no download."""
    source = (node_modules / "js-tiktoken/dist/ranks/cl100k_base.cjs").read_text()
    module = json.loads(source[source.index("{") : source.rindex("}") + 1])
    _prefix, _first_rank, *tokens = module["bpe_ranks"].split()
    content = "".join(f"{token} {rank}\n" for rank, token in enumerate(tokens)).encode()
    assert hashlib.sha256(content).hexdigest() == ENCODING_SHA256
    (cache_directory / hashlib.sha1(ENCODING_URL).hexdigest()).write_bytes(content)


def run_call(call: dict[str, Any]) -> list[list[float]] | str:
    options = call["request"] | {"api_key": call["key"]}
    texts = options.pop("input")
    client = (
        AzureOpenAIEmbeddings(azure_endpoint=call["base"], **options)
        if call["azure"]
        else OpenAIEmbeddings(base_url=call["base"] + "/openai/v1", **options)
    )
    try:
        if isinstance(texts, str):
            return [client.embed_query(texts)]
        return client.embed_documents(texts)
    except openai.RateLimitError:
        return "RateLimitError"


calls = json.load(sys.stdin)
with TemporaryDirectory() as cache_directory:
    write_encoding_cache(Path(calls[0]["node_modules"]), Path(cache_directory))
    os.environ["TIKTOKEN_CACHE_DIR"] = cache_directory
    # This variable takes precedence over LangSmith's other tracing variables.
    os.environ["LANGSMITH_TRACING_V2"] = "false"
    print(json.dumps([run_call(call) for call in calls]))
