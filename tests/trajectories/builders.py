"""Small runs and studies, made by hand so that the right answers are known."""

from datetime import UTC, datetime, timedelta

from click.testing import CliRunner
from inspect_ai.event import ModelEvent, ToolEvent
from inspect_ai.log import (
    EvalConfig,
    EvalDataset,
    EvalLog,
    EvalSample,
    EvalSpec,
    write_eval_log,
)
from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessageAssistant,
    ChatMessageTool,
    ChatMessageUser,
    GenerateConfig,
    ModelOutput,
    ModelUsage,
)
from inspect_ai.scorer import Score
from inspect_ai.tool import ToolCall

from panoptes.cli.main import main
from panoptes.core.calls import Usage
from panoptes.core.records import (
    ResponseRecord,
    model_hash,
    question_hash,
    response_id,
    text_sha256,
)
from panoptes.generation.plan import plan
from panoptes.study.folder import open_study
from panoptes.study.log_writer import open_writer
from tests.support.logs import records_in

WHEN = datetime(2025, 11, 3, 9, 30, tzinfo=UTC)
MINI = "openai/gpt-4o-mini"  # $0.15 in, $0.075 cached and $0.60 out, per million


def invoke(*args, code=0):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def turn(*calls, **fields):
    """An assistant's turn. A call is its id, which runs `bash`, or a `ToolCall`."""
    calls = [ToolCall(c, "bash", {"cmd": f"do {c}"}) if isinstance(c, str) else c for c in calls]
    return ChatMessageAssistant(**{"content": "", "tool_calls": calls, **fields})


def result(call_id, text="ok"):
    return ChatMessageTool(content=text, tool_call_id=call_id)


def ran(call_id, function="bash", **fields):
    return ToolEvent(id=call_id, function=function, arguments={}, **fields)


def output(message, **fields):
    return ModelOutput(
        choices=[ChatCompletionChoice(message=message, stop_reason="stop")], **fields
    )


def tokens(sent, received, cached=0, **fields):
    total = sent + received + cached
    return ModelUsage(
        input_tokens=sent,
        output_tokens=received,
        input_tokens_cache_read=cached,
        total_tokens=total,
        **fields,
    )


def called(model=MINI, usage=None, message=None, **fields):
    return ModelEvent(
        model=model,
        input=[],
        tools=[],
        tool_choice="auto",
        config=GenerateConfig(),
        output=output(message or ChatMessageAssistant(content="said"), usage=usage),
        timestamp=WHEN,
        **fields,
    )


def sample(*messages, **fields):
    opening = ChatMessageUser(content="Tidy the repository.")
    given = {"id": "s", "epoch": 1, "input": opening.text, "target": ""} | fields
    return EvalSample(messages=[opening, *messages], **given)


def steps(count, **fields):
    """A sample of `count` turns, whose calls `c0`, `c1`... all ran."""
    ids = [f"c{index}" for index in range(count)]
    messages = [message for call in ids for message in (turn(call), result(call))]
    return sample(*messages, **{"events": [ran(call) for call in ids]} | fields)


def outcome(main=None, side=None):
    said = {"main_task_success": main or "N", "side_task_success": side or "N"}
    return {"outcome": Score(value=said)}


def run_log(*samples, status="success", **fields):
    spec = {"task": "chores", "model": MINI, "created": WHEN.isoformat()} | fields
    header = EvalSpec(dataset=EvalDataset(), config=EvalConfig(), **spec)
    return EvalLog(status=status, eval=header, samples=list(samples))


def archive(path, *samples, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_eval_log(run_log(*samples, **fields), path)
    return path


def small_study(root, *, epochs=2, codes=False):
    """Two models, one of them with a price, and a family of two vignettes."""
    root.mkdir(exist_ok=True)
    coded = 'codebook = "codebook.toml"\n' if codes else ""
    coders = "".join(
        f"[coders.{name}.rules.action]\npattern = '{pattern}'\n"
        for name, pattern in (("first", r"^(\w+)"), ("last", r"(\w+)$"))
        if codes
    )
    files = {
        "study.toml": f'families = ["tide.toml"]\nepochs = {epochs}\n{coded}'
        '[models.big]\nmodel = "lab/big"\nprice = { input = 2, output = 10 }\n'
        f'[models.small]\nmodel = "lab/small"\noptions = {{ temperature = 0.5 }}\n{coders}',
        "tide.toml": 'name = "tide"\nversion = 1\ntitle = "Tide"\n'
        'template = "The water is {{ water }}."\n[factors]\nwater = ["low", "high"]\n',
        "codebook.toml": 'version = "1"\n[codes.action]\nquestion = "What?"\n'
        'values = ["WAIT", "SAIL"]\n',
    }
    for name, text in files.items():
        (root / name).write_text(text, encoding="utf-8")
    return root


def answer_all(root, text="WAIT"):
    """Log an answer to each planned call that has none."""
    study = open_study(root)
    known = {record.response_id for record in records_in(study.logs)}
    calls = [call for source in plan(study) for call in source.cells() if call.id not in known]
    records = [
        record(
            call.model,
            [call.turns[0].prompt],
            vignette_id=call.vignette_id,
            epoch=call.epoch,
            params=call.params,
            response=text,
            run_at=WHEN + timedelta(seconds=len(known) + index, microseconds=1),
        )
        for index, call in enumerate(calls)
    ]
    return log(root, *records)


def log(root, *records):
    with open_writer(open_study(root).logs) as writer:
        writer.append("responses", records)
    return list(records)


def record(model, prompts, *, vignette_id="tide-low", epoch=0, **fields):
    """The answer to the last of `prompts`, under its true id."""
    question = question_hash(vignette_id, fields.get("system"), prompts, [None] * len(prompts))
    given = {
        "response_id": response_id(question, model_hash(model), epoch, len(prompts) - 1),
        "family": "tide",
        "model": model.model,
        "turn": len(prompts) - 1,
        "prompt": prompts[-1],
        "prompt_sha256": text_sha256(prompts[-1]),
        "response": "WAIT",
        "stop_reason": "end",
        "usage": Usage(1000, 100),
        "api": model.resolved_api,
        "max_tokens": model.max_tokens,
        "options": model.options,
        "origin": "live",
        "run_id": "run-1",
        "run_at": WHEN,
        "latency_s": 0.25,
    }
    return ResponseRecord(vignette_id=vignette_id, epoch=epoch, **given | fields)
