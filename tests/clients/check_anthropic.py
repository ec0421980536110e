"""The official `anthropic` package against a scripted model. Arguments: the server's URL and its key."""

import sys
from typing import Any

import anthropic
import pydantic

URL, KEY = sys.argv[1:]
# Strict validation checks every reply and every event against the package's own types.
client = anthropic.Anthropic(base_url=URL, api_key=KEY, max_retries=0, _strict_response_validation=True)
QUESTION: Any = {"model": "deltafin-kimi-k3", "messages": [{"role": "user", "content": "Is it windy?"}]}
THINKING: Any = {"thinking": {"type": "adaptive"}}
TOOL = {"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}


class Weather(pydantic.BaseModel):
    windy: bool


def blocks(message: Any) -> list[Any]:
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]


def text() -> None:
    whole = client.messages.create(**QUESTION, max_tokens=99)
    assert (whole.content[0].text, whole.stop_reason) == ("It is calm.", "end_turn")
    assert client.messages.count_tokens(**QUESTION).input_tokens == whole.usage.input_tokens
    with client.messages.stream(**QUESTION, max_tokens=99, stop_sequences=["calm"]) as stream:
        assert "".join(stream.text_stream) == "It is "
        streamed = stream.get_final_message()
    assert (streamed.stop_reason, streamed.stop_sequence) == ("stop_sequence", "calm")
    assert (streamed.usage.input_tokens, streamed.usage.cache_read_input_tokens) == (0, whole.usage.input_tokens)


def tool_loop() -> None:
    request = QUESTION | THINKING | {"tools": [TOOL], "max_tokens": 999}
    with client.messages.stream(**request) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        reply = stream.get_final_message()
    assert "" in pieces and len([piece for piece in pieces if piece]) > 4
    assert [block.type for block in reply.content] == ["thinking", "text", "tool_use"]
    assert (reply.content[2].input, reply.stop_reason) == ({"city": 'Oslo "S"\n'}, "tool_use")
    assert blocks(client.messages.create(**request)) == blocks(reply)

    result = {"type": "tool_result", "tool_use_id": reply.content[2].id, "content": "Calm"}
    history = [*request["messages"], reply.to_param(), {"role": "user", "content": [result]}]
    answer = client.beta.messages.create(**request | {"messages": history})
    assert answer.content[1].text == "It is calm."
    assert answer.usage.cache_read_input_tokens > reply.usage.input_tokens


def cut_call() -> None:
    request = QUESTION | {"tools": [TOOL], "max_tokens": 999}
    request["max_tokens"] = client.messages.create(**request).usage.output_tokens - 25
    with client.messages.stream(**request) as stream:
        assert stream.get_final_message().stop_reason == "max_tokens"


def malformed_call() -> None:
    request = QUESTION | {"tools": [TOOL], "max_tokens": 999, "system": "Stumble."}
    try:
        with client.messages.stream(**request) as stream:
            reply = stream.get_final_message()
    except anthropic.APIStatusError as error:
        assert "malformed tool call" in error.message
    else:
        raise AssertionError(f"{reply} passed for whole calls")
    assert [block.input for block in client.messages.create(**request).content] == [{}]


def structured_output() -> None:
    reply = client.messages.parse(**QUESTION, max_tokens=99, output_format=Weather)
    assert reply.parsed_output == Weather(windy=False)


def refusal(caller: anthropic.Anthropic, **fields: Any) -> anthropic.APIStatusError:
    try:
        caller.messages.create(**QUESTION, max_tokens=1, **fields)
    except anthropic.APIStatusError as error:
        anthropic.types.ErrorResponse.model_validate(error.body)
        return error
    raise AssertionError(f"{fields} was accepted")


def errors() -> None:
    assert isinstance(refusal(client, tool_choice={"type": "any"}), anthropic.BadRequestError)
    assert isinstance(refusal(client.with_options(api_key="wrong")), anthropic.AuthenticationError)


for check in [text, tool_loop, cut_call, malformed_call, structured_output, errors]:
    check()
