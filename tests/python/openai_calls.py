"""Runs concurrent calls with the official SDK. See tests/clients/sdk.rs for the input and output format."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai


def create_client(call: dict[str, Any]) -> openai.OpenAI:
    client: openai.OpenAI
    if call.get("azure"):
        client = openai.AzureOpenAI(
            azure_endpoint=call["base"], api_key=call["key"], api_version="2024-10-21"
        )
    else:
        client = openai.OpenAI(
            base_url=call["base"] + "/openai/v1", api_key=call["key"]
        )
    return (
        client.with_options(timeout=call["timeout"], max_retries=5)
        if "timeout" in call
        else client
    )


def run_call(call: dict[str, Any]) -> dict[str, Any]:
    client = create_client(call)
    result: dict[str, Any] = {"text": ""}
    try:
        if "prompt" not in call:
            return {"models": [model.id for model in client.models.list()]}
        request = {
            "model": call["model"],
            "messages": [{"role": "user", "content": call["prompt"]}],
        }
        if call.get("stream"):
            for chunk in client.chat.completions.create(**request, stream=True):
                result["text"] += "".join(
                    choice.delta.content or ""
                    for choice in chunk.choices
                    if choice.delta
                )
        else:
            result["text"] = (
                client.chat.completions.create(**request).choices[0].message.content
            )
    except openai.APIError as error:
        result |= {"raised": type(error).__name__, "error": error.body}
    return result


calls = json.load(sys.stdin)
with ThreadPoolExecutor(len(calls)) as pool:
    json.dump(list(pool.map(run_call, calls)), sys.stdout)
