"""bespokelabs-curator on its OpenAI backend, with its display off."""

from order import order, prompts  # isort: skip

from bespokelabs import curator

_NO_LIMIT = {"requests_per_minute": 10**7, "tokens_per_minute": 10**11}  # its defaults are low

limits = {f"max_{name}": int(value) for name, value in (_NO_LIMIT | order.limits).items()}
llm = curator.LLM(
    model_name=order.model,
    backend="openai",
    generation_params={"max_tokens": order.max_tokens},
    backend_params={"max_concurrent_requests": order.concurrency, **limits},
)
assert len(llm(prompts, working_dir=order.folder).dataset) == order.cells
