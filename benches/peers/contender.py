"""A peer in the outage drills. Reads requests from stdin and writes responses to stdout as JSON Lines."""

import asyncio
import itertools
import json
import random
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import openai

MAX_ATTEMPTS = 5
Sender = Callable[[dict[str, Any]], Awaitable[str | None]]


@dataclass
class PeerConfig:
    kind: str
    model: str
    endpoints: list[str]
    tpm: int | None
    rpm: int | None
    timeout: float


def get_retry_delay(error: openai.APIError) -> float | None:
    if not isinstance(error, openai.APIStatusError):
        return None
    delay_ms = error.response.headers.get("retry-after-ms")
    return float(delay_ms) / 1000 if delay_ms else None


async def read_text(response: Any) -> str | None:
    """Returns the first choice's text from a completion or a stream."""
    if hasattr(response, "__aiter__"):
        return "".join([choice.delta.content or "" async for chunk in response for choice in chunk.choices])
    text: str | None = response.choices[0].message.content
    return text


def create_sdk_sender(config: PeerConfig, max_attempts: int | None) -> Sender:
    """Fails over immediately. After all regions fail, sleeps for retry-after-ms or the SDK's backoff."""
    clients = [
        openai.AsyncOpenAI(
            base_url=f"{url}/openai/v1", api_key="drill", max_retries=0, timeout=config.timeout
        )
        for url in config.endpoints
    ]

    async def send_request(request: dict[str, Any]) -> str | None:
        retry_delays: list[float] = []
        for attempt in itertools.islice(itertools.count(), max_attempts):
            round_index, region_index = divmod(attempt, len(clients))
            if region_index == 0 and retry_delays:
                await asyncio.sleep(min(retry_delays))
                retry_delays.clear()
            try:
                return await read_text(await clients[region_index].chat.completions.create(**request))
            except openai.APIError as error:
                backoff = min(0.5 * 2 ** min(round_index, 4), 8) * random.uniform(0.75, 1)
                retry_delays.append(get_retry_delay(error) or backoff)
        return None

    return send_request


def create_litellm_sender(config: PeerConfig, is_balanced: bool) -> Sender:
    """Load-balances both regions if `is_balanced`; otherwise west is the fallback. Makes 5 or 6 attempts."""
    import litellm  # Imported lazily: the import takes seconds, and only the LiteLLM peers need it.

    litellm.suppress_debug_info = True
    rate_limits = {name: limit for name, limit in [("tpm", config.tpm), ("rpm", config.rpm)] if limit}
    model_names = [config.model, config.model if is_balanced else "west"]
    deployments = [
        {
            "model_name": name,
            "litellm_params": {
                "model": f"openai/{config.model}",
                "api_base": f"{url}/openai/v1",
                "api_key": "drill",
                "max_retries": 0,
                **rate_limits,
            },
        }
        for name, url in zip(model_names, config.endpoints, strict=False)
    ]
    router = litellm.Router(
        model_list=deployments,
        timeout=config.timeout,
        num_retries=MAX_ATTEMPTS - 1 if is_balanced else 2,
        fallbacks=[] if is_balanced or len(deployments) == 1 else [{config.model: ["west"]}],
    )

    async def send_request(request: dict[str, Any]) -> str | None:
        try:
            return await read_text(await router.acompletion(**request))
        except (openai.OpenAIError, ValueError):
            return None

    return send_request


async def main() -> None:
    config = PeerConfig(**json.loads(sys.argv[1]))
    response_stream, sys.stdout = sys.stdout, sys.stderr
    sender_factories: dict[str, Callable[[], Sender]] = {
        "sdk": lambda: create_sdk_sender(config, MAX_ATTEMPTS),
        "retrying-sdk": lambda: create_sdk_sender(config, None),
        "litellm-balanced": lambda: create_litellm_sender(config, is_balanced=True),
        "litellm-fallback": lambda: create_litellm_sender(config, is_balanced=False),
    }
    send_request = sender_factories[config.kind]()

    async def handle_request(request_index: int, request: dict[str, Any]) -> None:
        print(json.dumps([request_index, await send_request(request)]), file=response_stream, flush=True)

    stdin_reader = asyncio.StreamReader()
    loop = asyncio.get_running_loop()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stdin_reader), sys.stdin)
    print("ready", file=response_stream, flush=True)
    async with asyncio.TaskGroup() as task_group:
        async for line in stdin_reader:
            task_group.create_task(handle_request(*json.loads(line)))


if __name__ == "__main__":
    asyncio.run(main())
