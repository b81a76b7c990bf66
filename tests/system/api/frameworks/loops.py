"""Runs one framework's tool loop in every dialect that it speaks, whole and streamed.

Usage: loops.py FRAMEWORK URL MODEL. It prints a line of JSON for each loop.
"""

import asyncio
import json
import sys

from pydantic import BaseModel

FRAMEWORK, URL, MODEL = sys.argv[1:]
OPENAI = {"base_url": f"{URL}/v1", "api_key": "unused"}
ANTHROPIC = {"base_url": URL, "api_key": "unused"}
QUESTION = "What is the weather in Oslo?"

cities = []


class Weather(BaseModel):
    city: str
    degrees: int


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    cities.append(city)
    return f"17 degrees in {city}"


async def langchain():
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    for streaming in (False, True):
        options = {"model": MODEL, "temperature": 0, "streaming": streaming}
        for model in (
            ChatOpenAI(**options, **OPENAI),
            ChatOpenAI(**options, **OPENAI, use_responses_api=True),
            ChatAnthropic(**options, **ANTHROPIC),
        ):
            state = await create_agent(model, [get_weather]).ainvoke({"messages": QUESTION})
            answer = state["messages"][-1].text
            parsed = await model.with_structured_output(Weather).ainvoke(answer)
            assert parsed == Weather(city="Oslo", degrees=17), parsed
            yield answer


async def pydantic_ai():
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    for model in (
        OpenAIChatModel(MODEL, provider=OpenAIProvider(**OPENAI)),
        OpenAIResponsesModel(MODEL, provider=OpenAIProvider(**OPENAI)),
        AnthropicModel(MODEL, provider=AnthropicProvider(**ANTHROPIC)),
    ):
        greedy = {"extra_body": {"min_p": 1}}  # it drops a temperature for Anthropic
        agent = Agent(model, tools=[get_weather], model_settings=greedy)
        answer = (await agent.run(QUESTION)).output
        yield answer
        async with agent.run_stream(QUESTION) as run:
            yield await run.get_output()
        parsed = await Agent(model, output_type=Weather, model_settings=greedy).run(answer)
        assert parsed.output == Weather(city="Oslo", degrees=17), parsed.output


async def openai_agents():
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    for kind in (agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel):
        agent = agents.Agent(
            name="Forecaster",
            model=kind(MODEL, AsyncOpenAI(**OPENAI)),
            tools=[agents.function_tool(get_weather)],
            model_settings=agents.ModelSettings(temperature=0),
        )
        yield (await agents.Runner.run(agent, QUESTION)).final_output
        run = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in run.stream_events():
            pass
        yield run.final_output


async def main():
    async for answer in globals()[FRAMEWORK]():
        print(json.dumps({"cities": cities, "answer": answer}), flush=True)
        cities.clear()


asyncio.run(main())
