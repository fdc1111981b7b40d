"""Submits each request and polls it with the Azure SDK's long-running operation poller."""

import json
import sys
from typing import Any

from azure.core import PipelineClient
from azure.core.exceptions import HttpResponseError
from azure.core.polling import LROPoller
from azure.core.polling.base_polling import LROBasePolling
from azure.core.rest import HttpRequest


def submit_and_poll(url: str, key: str, body: dict[str, Any]) -> dict[str, Any]:
    client: PipelineClient[Any, Any] = PipelineClient(url)
    request = HttpRequest("POST", url, json=body, headers={"x-functions-key": key})
    initial_response = client.send_request(request, _return_pipeline_response=True)
    poller = LROPoller(
        client,
        initial_response,
        lambda response: response.http_response.json(),
        LROBasePolling(),
    )
    try:
        return {"result": poller.result(), "status": poller.status()}
    except HttpResponseError as error:
        return {"code": error.error and error.error.code, "status": poller.status()}


test_input = json.load(sys.stdin)
json.dump(
    [
        submit_and_poll(test_input["url"], test_input["key"], body)
        for body in test_input["requests"]
    ],
    sys.stdout,
)
