"""inspect-ai, with no scorer, and with its display and live logging off."""

from order import order, prompts  # isort: skip

import inspect_ai
from inspect_ai.dataset import Sample

(log,) = inspect_ai.eval(
    inspect_ai.Task(dataset=[Sample(prompt) for prompt in prompts]),
    model=f"openai/{order.model}",
    model_args={"responses_api": False},
    max_tokens=order.max_tokens,
    max_connections=order.concurrency,
    log_dir=order.folder,
    log_realtime=False,
    log_model_api=False,
    log_buffer=1000,
    display="none",
)
assert log.status == "success", log.error
