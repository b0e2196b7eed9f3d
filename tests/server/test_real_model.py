"""The official clients, against the real command with a real model."""

import json

import anthropic
import openai
import pytest
from pydantic import BaseModel

from tests.support.serving import Served
from tests.support.vocabularies import smollm_folder

ASK = {"model": "any", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
WEATHER = {"role": "user", "content": "What is the weather in Paris?"}
PLACE = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
REPORT = "It is 21 degrees and sunny in Paris."


class Capital(BaseModel):
    city: str


@pytest.fixture(scope="module")
def url():
    smollm_folder()  # skips if the hub is out of reach
    flags = "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-c", 1024, "-t", 1, "--temp", 0, "-n", 40
    with Served(*flags, "--api-key", "key") as served:
        yield served.url


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
def test_openai(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
    create = client.chat.completions.create
    text = create(**ASK).choices[0].message.content
    assert "Paris" in text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in create(**ASK, stream=True)) == text
    assert client.responses.create(model="any", input=ASK["messages"]).output_text == text
    with client.responses.stream(model="any", input=ASK["messages"]) as stream:
        assert stream.get_final_response().output_text == text
    assert (
        "Paris" in client.completions.create(model="any", prompt="The capital of France is").choices[0].text
    )
    assert (
        client.chat.completions.parse(**ASK, response_format=Capital).choices[0].message.parsed.city
        == "Paris"
    )

    asked = {
        "model": "any",
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": PLACE}}],
    }
    said = (
        create(**asked, messages=[WEATHER], tool_choice="required", parallel_tool_calls=False)
        .choices[0]
        .message
    )
    [call] = said.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": REPORT}
    second = create(**asked, messages=[WEATHER, said, result], max_tokens=10)
    assert second.usage.prompt_tokens_details.cached_tokens > second.usage.prompt_tokens / 2

    with pytest.raises(openai.BadRequestError, match="too long") as refusal:
        create(model="any", messages=ASK["messages"] * 300)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.embeddings.create(model="any", input="x")


def test_anthropic(url):
    client = anthropic.Anthropic(base_url=url, api_key="key", max_retries=0)
    text = client.messages.create(**ASK, max_tokens=40).content[0].text
    assert "Paris" in text
    with client.messages.stream(**ASK, max_tokens=40) as stream:
        assert "".join(stream.text_stream) == text
    assert client.messages.parse(**ASK, max_tokens=40, output_format=Capital).parsed_output.city == "Paris"

    asked = {"model": "any", "max_tokens": 40, "tools": [{"name": "weather", "input_schema": PLACE}]}
    with client.messages.stream(
        **asked, messages=[WEATHER], tool_choice={"type": "tool", "name": "weather"}
    ) as stream:
        [call] = stream.get_final_message().content
    assert call.input == {"city": "Paris"}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": REPORT}]}
    second = client.messages.create(
        **asked, messages=[WEATHER, {"role": "assistant", "content": [call]}, result]
    )
    assert second.content
    assert second.usage.cache_read_input_tokens > second.usage.input_tokens

    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(model="any", messages=ASK["messages"] * 300, max_tokens=1)
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.count_tokens(**ASK)
