"""Runs embeddings calls with the official SDK. See tests/embeddings_clients.rs for the input and output format."""

import json
import sys
from typing import Any

import openai


def run_call(call: dict[str, Any]) -> list[list[float]]:
    client = (
        openai.AzureOpenAI(
            azure_endpoint=call["base"], api_key=call["key"], api_version="2024-10-21"
        )
        if call["azure"]
        else openai.OpenAI(base_url=call["base"] + "/openai/v1", api_key=call["key"])
    )
    items = client.embeddings.create(**call["request"]).data
    assert [item.index for item in items] == list(range(len(items)))
    return [item.embedding for item in items]


json.dump([run_call(call) for call in json.load(sys.stdin)], sys.stdout)
