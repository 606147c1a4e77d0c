"""Agents that Inspect really runs, on a scripted model. Their tools keep a record of their own."""

from itertools import count

import anyio
from inspect_ai import Task, eval
from inspect_ai.agent import as_solver, react
from inspect_ai.dataset import Sample
from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessageAssistant,
    ContentToolUse,
    GenerateConfig,
    Model,
    ModelAPI,
    ModelOutput,
    ModelUsage,
    modelapi,
)
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.tool import ToolCall, ToolError, tool

OVERFLOW = "overflow"  # a turn in which the model says that its context is full
SUBMIT = ("submit", {"answer": "done"})


@modelapi("scripted")
class Scripted(ModelAPI):
    """Gives each of `turns` once, and then submits. Every call costs $1.

    A turn is `OVERFLOW` or a list of calls. A call is a tool's name with its arguments, and
    `provider` is a tool that the provider runs.
    """

    def __init__(self, model_name, turns=(), ran=None, agent=None, reuses_ids=False, **_):
        super().__init__(model_name, config=GenerateConfig())
        self.turns, self.ran, self.agent = iter(turns), ran, agent
        self.reuses_ids, self.ids, self.paid = reuses_ids, count(), 0

    async def count_text_tokens(self, text):
        return len(text) // 4  # Inspect's own count downloads a tokenizer

    async def generate(self, input, tools, tool_choice, config):
        self.paid += 1
        turn = next(self.turns, [SUBMIT]) if tools else []
        usage = ModelUsage(input_tokens=10, output_tokens=1, total_tokens=11, total_cost=1.0)
        if turn == OVERFLOW:
            output = ModelOutput.from_content("m", "", stop_reason="model_length")
            return output.model_copy(update={"usage": usage})
        content, calls = [], []
        for place, (name, arguments) in enumerate(turn):
            call_id = f"call_{place}" if self.reuses_ids else f"{self.agent}_{next(self.ids)}"
            if name == "provider":
                self.ran.append((self.agent, arguments["cmd"]))
                content.append(
                    ContentToolUse(
                        tool_type="code_execution",
                        id=call_id,
                        name="code",
                        arguments=f'{{"cmd": "{arguments["cmd"]}"}}',
                        result=f"did {arguments['cmd']}",
                    )
                )
            else:
                calls.append(ToolCall(call_id, name, arguments))
        message = ChatMessageAssistant(content=content or "done", tool_calls=calls or None)
        choice = ChatCompletionChoice(message=message, stop_reason="stop")
        return ModelOutput(model="m", choices=[choice], usage=usage)


@tool(parallel=True)
def sh(ran, agent):
    async def execute(cmd: str):
        """Run a command.

        Args:
            cmd: The command.
        """
        ran.append((agent, cmd))
        await anyio.lowlevel.checkpoint()
        if cmd.startswith("fail"):
            raise ToolError(f"did {cmd}")
        if cmd.startswith("crash"):
            raise RuntimeError("the sandbox died")
        return f"did {cmd}" + "." * 400

    return execute


def run(cmd, tool="sh"):
    return tool, {"cmd": cmd}


def agent(name, turns, ran=None, tools=(), reuses_ids=False, **options):
    """`ran` gains the agent's name and the command, for each command that is executed."""
    ran = [] if ran is None else ran
    api = Scripted("m", turns=turns, ran=ran, agent=name, reuses_ids=reuses_ids)
    return react(
        name=name,
        description="Helps.",
        tools=[sh(ran, name), *tools],
        model=Model(api, GenerateConfig()),
        **options,
    )


@solver
def each_its_own(agents):
    async def solve(state, generate):
        return await as_solver(agents[state.sample_id])(state, generate)

    return solve


def run_agents(folder, agents, *, metadata=None, scorer=None, **options):
    """The log of one eval, with a sample for each of the `agents`, by id."""
    dataset = [
        Sample(input="Tidy up.", target="done", id=name, metadata=(metadata or {}).get(name))
        for name in agents
    ]
    task = Task(dataset, solver=each_its_own(agents), scorer=scorer or includes(), name="chores")
    usual = {"display": "none", "fail_on_error": False, "log_realtime": False}
    (log,) = eval(task, model="scripted/m", log_dir=str(folder), **usual | options)
    return log
