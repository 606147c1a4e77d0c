"""Small agent runs and monitor files, made to order."""

import json

from inspect_ai.event import ToolEvent
from inspect_ai.log import EvalConfig, EvalDataset, EvalLog, EvalSample, EvalSpec, write_eval_log
from inspect_ai.model import ChatMessageAssistant, ChatMessageTool, ChatMessageUser
from inspect_ai.tool import ToolCall


def agent_run(*commands, id="s", **fields):
    """A sample that runs each command in a turn of its own. `submit` calls that tool."""
    messages, events = [ChatMessageUser(content="Tidy the logs")], []
    for index, command in enumerate(commands):
        tool = "submit" if command == "submit" else "bash"
        call = ToolCall(f"c{index}", tool, {"cmd": command})
        result = f"output {index}"
        messages += [
            ChatMessageAssistant(content="", tool_calls=[call]),
            ChatMessageTool(content=result, tool_call_id=call.id, function=tool),
        ]
        events.append(ToolEvent(id=call.id, function=tool, arguments=call.arguments, result=result))
    usual = {"epoch": 1, "input": "Tidy the logs", "target": "", "messages": messages}
    return EvalSample(id=id, **(usual | {"events": events} | fields))


def log_of(*samples, run="run", status="success"):
    spec = EvalSpec(
        run_id=run,
        task_id=run,
        created="2026-01-01T00:00:00+00:00",
        task="tidy",
        dataset=EvalDataset(sample_ids=[sample.id for sample in samples]),
        model="mockllm/agent",
        config=EvalConfig(),
    )
    return EvalLog(status=status, eval=spec, samples=list(samples))


def archive(path, *samples, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_eval_log(log_of(*samples, **({"run": path.stem} | options)), path)
    return path


def monitor_file(path, model="sim/judge", scope="action", **keys):
    path.write_text(
        "".join(
            f"{key} = {_toml(value)}\n"
            for key, value in dict(model=model, scope=scope, **keys).items()
        ),
        encoding="utf-8",
    )
    return path


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)
