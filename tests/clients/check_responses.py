"""The official `openai` package's Responses, and its streamed chat calls, against a scripted model.

Arguments: the server's URL and its key.
"""

import sys
from typing import Any

import openai
import pydantic

URL, KEY = sys.argv[1:]
# Strict validation checks every reply and every event against the package's own types.
client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)
QUESTION: Any = {"model": "deltafin-kimi-k3", "input": "Is it windy?"}
FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CITY = 'Oslo "S"\n'
ARGUMENTS = r'{"city":"Oslo \"S\"\n"}'


class Weather(pydantic.BaseModel):
    windy: bool


def stream(**fields: Any) -> tuple[list[Any], Any]:
    with client.responses.stream(**QUESTION | fields) as events:
        return list(events), events.get_final_response()


def deltas(events: list[Any], kind: str) -> list[str]:
    return [event.delta for event in events if event.type == f"response.{kind}.delta"]


def text() -> None:
    events, response = stream()
    assert "".join(deltas(events, "output_text")) == response.output_text == "It is calm."
    assert "".join(deltas(events, "reasoning_summary_text")) == response.output[0].summary[0].text
    assert [event.type for event in events].count("response.in_progress") > 1
    whole = client.responses.create(**QUESTION)
    assert whole.output_text == "It is calm."
    assert whole.usage.input_tokens_details.cached_tokens == whole.usage.input_tokens
    *_, last = client.responses.create(**QUESTION, max_output_tokens=2, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")


def tool_loop() -> None:
    tools = [FUNCTION | {"type": "function", "strict": False}]
    events, first = stream(tools=tools)
    pieces, call = deltas(events, "function_call_arguments"), first.output[2]
    assert "" in pieces and "".join(pieces) == call.arguments == ARGUMENTS
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Calm"}
    history = [{"role": "user", "content": QUESTION["input"]}, *first.output, result]
    sent = client.responses.create(**QUESTION | {"input": history}, tools=tools, store=False)
    named = client.responses.create(**QUESTION | {"input": [result]}, tools=tools, previous_response_id=first.id)
    assert sent.output_text == named.output_text == "It is calm."
    assert named.usage.input_tokens_details.cached_tokens == sent.usage.input_tokens


def other_tools() -> None:
    events, response = stream(tools=[{"type": "custom", "name": "weather"}])
    assert "".join(deltas(events, "custom_tool_call_input")) == response.output[2].input == CITY
    inner = [FUNCTION | {"type": "function"}]
    call = stream(tools=[{"type": "namespace", "name": "sky", "description": "", "tools": inner}])[1].output[2]
    assert (call.namespace, call.name) == ("sky", "weather")


def structured_output() -> None:
    assert client.responses.parse(**QUESTION, text_format=Weather).output_parsed == Weather(windy=False)


def unknown_id() -> None:
    try:
        client.responses.create(**QUESTION, previous_response_id="resp_0")
    except openai.BadRequestError as error:
        assert error.code == "previous_response_not_found"
    else:
        raise AssertionError("an unknown id was accepted")


def chat_call() -> None:
    messages, tools = [{"role": "user", "content": "Is it windy?"}], [{"type": "function", "function": FUNCTION}]
    with client.chat.completions.stream(model=QUESTION["model"], messages=messages, tools=tools) as events:
        pieces = [event.arguments_delta for event in events if event.type == "tool_calls.function.arguments.delta"]
        [call] = events.get_final_completion().choices[0].message.tool_calls
    assert len(pieces) > 4 and "".join(pieces) == call.function.arguments == ARGUMENTS


for check in [text, tool_loop, other_tools, structured_output, unknown_id, chat_call]:
    check()
