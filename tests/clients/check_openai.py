"""The official `openai` package against tiny K3. Arguments: the server's URL and its key."""

import sys
from typing import Any, Literal

import openai
import pydantic

URL, KEY = sys.argv[1:]
MODEL = "deltafin-kimi-k3"
# Strict validation checks every reply against the package's own types.
client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)
QUESTION: Any = {"model": MODEL, "messages": [{"role": "user", "content": "Is it windy?"}]}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    windy: bool


def models() -> None:
    assert [model.id for model in client.models.list()] == [MODEL]
    assert client.models.retrieve(MODEL).owned_by == "deltafin"


def streamed_is_whole() -> None:
    request = QUESTION | {"max_tokens": 30, "temperature": 1, "seed": 5, "n": 2, "logprobs": True, "top_logprobs": 2}
    request["extra_body"] = {"thinking_budget": 4}
    whole = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        for field in ["content", "reasoning_content"]:
            assert "".join(getattr(part.delta, field, None) or "" for part in parts) == getattr(choice.message, field)
        assert [token for part in parts if part.logprobs for token in part.logprobs.content] == choice.logprobs.content
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens > 0


def raw_prompts() -> None:
    request: Any = {"model": MODEL, "prompt": "The river", "max_tokens": 8, "logprobs": 2}
    choice = client.completions.create(**request).choices[0]
    assert len(choice.logprobs.tokens) == 8
    # The package's type for a chunk demands a finish reason, which OpenAI's own streams lack too.
    lenient = openai.OpenAI(base_url=client.base_url, api_key=KEY)
    assert "".join(chunk.choices[0].text for chunk in lenient.completions.create(**request, stream=True)) == choice.text


def structured_output() -> None:
    reply = client.chat.completions.parse(**QUESTION, response_format=Weather, reasoning_effort="none", max_tokens=300)
    assert isinstance(reply.choices[0].message.parsed, Weather)


def tool_loop() -> None:
    request = QUESTION | {"tools": [openai.pydantic_function_tool(Weather)], "reasoning_effort": "none"}
    with client.chat.completions.stream(**request, tool_choice="required", parallel_tool_calls=False) as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls" and choice.message.tool_calls
    [call] = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Calm"}
    request["messages"] = [*request["messages"], choice.message, result]
    assert client.chat.completions.create(**request, max_tokens=4).usage.prompt_tokens_details.cached_tokens > 0


def refusal(caller: openai.OpenAI, **fields: Any) -> openai.APIStatusError:
    try:
        caller.chat.completions.create(**QUESTION, max_tokens=1, **fields)
    except openai.APIStatusError as error:
        return error
    raise AssertionError(f"{fields} was accepted")


def errors() -> None:
    assert refusal(client, temperature=9).param == "temperature"
    assert isinstance(refusal(client.with_options(api_key="wrong")), openai.AuthenticationError)
    endless: Any = {"model": MODEL, "prompt": "The river", "logit_bias": {"0": 100}, "stream": True}
    with client.completions.create(**endless), client.completions.create(**endless):
        assert isinstance(refusal(client), openai.RateLimitError)


for check in [models, streamed_is_whole, raw_prompts, structured_output, tool_loop, errors]:
    check()
