"""What a researcher writes in ten minutes: the SDK, a semaphore and a JSONL file."""

import asyncio
import json
from pathlib import Path

from order import order, prompts  # isort: skip

from openai import AsyncOpenAI, DefaultAioHttpClient


async def main() -> None:
    slots = asyncio.Semaphore(order.concurrency)
    # aiohttp is the cheaper of the SDK's two transports.
    async with AsyncOpenAI(http_client=DefaultAioHttpClient()) as client:
        with Path(order.folder, "answers.jsonl").open("w", encoding="utf-8") as log:

            async def ask(prompt: str) -> None:
                async with slots:
                    reply = await client.chat.completions.create(
                        model=order.model,
                        messages=[{"role": "user", "content": prompt}],
                        max_tokens=order.max_tokens,
                    )
                answer = reply.choices[0].message.content
                log.write(json.dumps({"prompt": prompt, "response": answer}) + "\n")

            await asyncio.gather(*map(ask, prompts))


asyncio.run(main())
