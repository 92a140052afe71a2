"""Types for JSON whose shape someone else decides: a client's request, a model's config, a peer's reply."""

from typing import Any

JsonObject = dict[str, Any]
