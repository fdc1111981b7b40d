"""Lists the responses that violate the OpenAPI document, and the documented responses that were not tested."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator

test_input = json.load(sys.stdin)
document = test_input["document"]
untested = {
    (method, path, status)
    for path, operations in document["paths"].items()
    for method, operation in operations.items()
    for status in operation["responses"]
    if status[0] in "23"
}


def find_path_template(path: str) -> str | None:
    if path in document["paths"]:
        return path
    return next(
        (
            template
            for template in document["paths"]
            if re.fullmatch(re.sub(r"{\w+}", "[^/]+", template), path)
        ),
        None,
    )


def find_violations(response: dict[str, Any]) -> Iterator[str]:
    path, status = find_path_template(response["path"]), str(response["status"])
    responses = (
        document["paths"].get(path, {}).get(response["method"], {}).get("responses", {})
    )
    spec = (
        responses.get(status)
        or responses.get(status[0] + "XX")
        or responses.get("default")
    )
    if not spec:
        yield "is not in the document"
        return
    untested.discard((response["method"], path, status))
    if "$ref" in spec:
        spec = document["components"]["responses"][spec["$ref"].split("/")[-1]]
    yield from (
        f"is missing header {name}"
        for name in spec.get("headers", {})
        if name not in response["headers"]
    )

    content, content_type = (
        spec.get("content", {}),
        response["headers"].get("content-type", "").split(";")[0],
    )
    if content_type in content:
        schema = content[content_type].get("schema", {}) | {
            "components": document["components"]
        }
        body = (
            json.loads(response["body"])
            if content_type == "application/json"
            else response["body"]
        )
        yield from (
            f"{error.json_path}: {error.message}"
            for error in Draft202012Validator(schema).iter_errors(body)
        )
    elif content or response["body"]:
        yield f"has undocumented content type {content_type!r}"


violations = [
    f"{response['method']} {response['path']} {response['status']} {violation}"
    for response in test_input["replies"]
    for violation in find_violations(response)
]
json.dump(
    violations
    + [" ".join(operation) + " was not tested" for operation in sorted(untested)],
    sys.stdout,
)
