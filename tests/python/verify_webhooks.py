"""Prints each delivery's event, or null if the Standard Webhooks verifier rejects it."""

import json
import sys
from typing import Any

from standardwebhooks import Webhook, WebhookVerificationError


def verify_delivery(secret: str, delivery: dict[str, Any]) -> Any:
    try:
        return Webhook(secret).verify(delivery["body"], delivery["headers"])
    except WebhookVerificationError:
        return None


test_input = json.load(sys.stdin)
json.dump(
    [
        verify_delivery(test_input["secret"], delivery)
        for delivery in test_input["deliveries"]
    ],
    sys.stdout,
)
