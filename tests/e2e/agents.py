"""What the tests of tools and schemas share."""

import anthropic
from harness import PATIENCE_S

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "description": "Today's weather in a city", "parameters": CITY}
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]
RESPONSE_TOOLS = [{"type": "function", **WEATHER}]
MESSAGE_TOOLS = [{"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": CITY}]


def anthropic_client(server, key=None):
    return anthropic.Anthropic(base_url=server.url, api_key=key or server.key, max_retries=0, timeout=PATIENCE_S)
