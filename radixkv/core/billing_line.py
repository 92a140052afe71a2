"""Some clients open every system prompt with a line that holds a fresh nonce. Prod drops it by default."""

import re

BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n?", re.IGNORECASE)


def drop_billing_line(text: str) -> str:
    return BILLING_LINE.sub("", text)
