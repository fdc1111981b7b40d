"""Checks each Responses operation of the official SDK. See tests/responses_clients/operations.rs."""

import asyncio
import json
import sys
from collections.abc import AsyncIterable, Awaitable
from typing import Any
from urllib.request import urlopen

from openai.types.responses import Response
from responses_scenario import Call, create_client

import openai
from openai import AsyncOpenAI


def build_request(call: Call) -> dict[str, Any]:
    return {"model": call["model"], "input": call["prompt"]}


def assert_completed(response: Response, call: Call) -> None:
    assert response.status == "completed", response
    assert response.output_text == call["expected_text"], response


async def assert_not_found(request: Awaitable[Any]) -> None:
    try:
        result = await request
    except openai.NotFoundError:
        return
    raise AssertionError(f"expected NotFoundError, got {result}")


async def collect_events(stream: AsyncIterable[Any]) -> list[Any]:
    """Omits heartbeats, which repeat the previous `sequence_number`."""
    events = []
    async for event in stream:
        if not events or events[-1].sequence_number != event.sequence_number:
            events.append(event)
    return events


def join_deltas(events: list[Any]) -> str:
    return "".join(
        event.delta for event in events if event.type == "response.output_text.delta"
    )


async def check_create(client: AsyncOpenAI, call: Call) -> None:
    for background in (False, True):
        request = build_request(call) | {"background": background}
        response = await client.responses.create(**request)
        assert response.status == ("queued" if background else "completed"), response
        while response.status in ("queued", "in_progress"):
            await asyncio.sleep(0.1)
            response = await client.responses.retrieve(response.id)
        assert_completed(response, call)

        stream = await client.responses.create(**request, stream=True)
        events = await collect_events(stream)
        assert events[0].type == "response.created", events
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert join_deltas(events) == call["expected_text"], events
        assert_completed(events[-1].response, call)
        retrieved = await client.responses.retrieve(events[0].response.id)
        assert retrieved == events[-1].response, retrieved


async def check_stream_helper(client: AsyncOpenAI, call: Call) -> None:
    for background in (False, True):
        request = build_request(call) | {"background": background}
        async with client.responses.stream(**request) as stream:
            assert join_deltas(await collect_events(stream)) == call["expected_text"]
            assert_completed(await stream.get_final_response(), call)


async def check_resume(client: AsyncOpenAI, call: Call) -> None:
    request = build_request(call) | {"background": True, "stream": True}
    events = []
    async with await client.responses.create(**request) as stream:
        async for event in stream:
            events.append(event)
            if event.type == "response.output_text.delta":
                break
    cursor = {
        "response_id": events[0].response.id,
        "starting_after": events[-1].sequence_number,
    }
    stream = await client.responses.retrieve(**cursor, stream=True)
    remaining_events = await collect_events(stream)
    assert join_deltas(events + remaining_events) == call["expected_text"]
    assert_completed(remaining_events[-1].response, call)
    async with client.responses.stream(**cursor) as stream:
        remaining_events = await collect_events(stream)
        assert join_deltas(events + remaining_events) == call["expected_text"]
        assert_completed(await stream.get_final_response(), call)


async def check_replay(client: AsyncOpenAI, call: Call) -> None:
    """Streams a response that was created without `stream`."""
    response = await client.responses.create(**build_request(call), background=True)
    async with client.responses.stream(response_id=response.id) as stream:
        assert join_deltas(await collect_events(stream)) == call["expected_text"]
        assert_completed(await stream.get_final_response(), call)


async def check_cancel(client: AsyncOpenAI, call: Call) -> None:
    response = await client.responses.create(
        model=call["model"], input="[[think:100]]", background=True
    )
    assert (await client.responses.cancel(response.id)).status == "cancelled"
    assert (await client.responses.retrieve(response.id)).status == "cancelled"


async def check_delete(client: AsyncOpenAI, call: Call) -> None:
    response = await client.responses.create(**build_request(call))
    await client.responses.delete(response.id)
    await assert_not_found(client.responses.retrieve(response.id))
    await assert_not_found(client.responses.input_items.list(response.id))


async def check_input_items(client: AsyncOpenAI, call: Call) -> None:
    texts = ["a", "b", "c", "d", call["prompt"]]
    response = await client.responses.create(
        model=call["model"], input=[{"role": "user", "content": text} for text in texts]
    )
    for options, expected in (({"order": "asc"}, texts), ({}, texts[::-1])):
        page = await client.responses.input_items.list(response.id, limit=2, **options)
        assert len(page.data) == 2 and page.has_more, page
        assert [item.content[0].text async for item in page] == expected


async def check_compact(client: AsyncOpenAI, call: Call) -> None:
    response = await client.responses.create(model=call["model"], input="first")
    compaction = await client.responses.compact(
        model=call["model"], previous_response_id=response.id, input="second"
    )
    assert compaction.object == "response.compaction", compaction
    *messages, compaction_item = compaction.output
    assert [message.content[0].text for message in messages] == ["first", "second"]
    assert compaction_item.type == "compaction", compaction
    items = [*compaction.output, {"role": "user", "content": call["prompt"]}]
    response = await client.responses.create(model=call["model"], input=items)
    assert_completed(response, call)


async def check_webhook(client: AsyncOpenAI, call: Call) -> None:
    response = await client.responses.create(**build_request(call), background=True)
    url = f"{call['webhook_url']}/{response.id}"
    delivery = json.load(await asyncio.to_thread(urlopen, url))
    event = client.webhooks.unwrap(
        delivery["body"], delivery["headers"], secret=call["webhook_secret"]
    )
    assert (event.type, event.object) == ("response.completed", "event"), event
    assert event.id.startswith("evt_") and event.created_at >= response.created_at
    assert event.data.id == response.id, event
    assert_completed(await client.responses.retrieve(event.data.id), call)


CHECKS = [
    check_create,
    check_stream_helper,
    check_resume,
    check_replay,
    check_cancel,
    check_delete,
    check_input_items,
    check_compact,
    check_webhook,
]


async def run_checks(call: Call) -> list[str]:
    async with create_client(call) as client:
        await asyncio.gather(*(check(client, call) for check in CHECKS))
    return [check.__name__.removeprefix("check_") for check in CHECKS]


async def run_calls() -> list[list[str]]:
    return await asyncio.gather(*map(run_checks, json.load(sys.stdin)))


json.dump(asyncio.run(run_calls()), sys.stdout)
