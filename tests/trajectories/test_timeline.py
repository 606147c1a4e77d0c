"""Actions, in logs that Inspect wrote of agents that it ran."""

from collections import Counter
from itertools import count
from random import Random

from inspect_ai.agent import as_tool, handoff, last_message
from inspect_ai.log import read_eval_log
from inspect_ai.model import CompactionEdit, CompactionSummary, CompactionTrim

from panoptes.trajectories.sample import committed_actions, diagnostics
from tests.trajectories.agents import OVERFLOW, agent, run, run_agents

GENERATED = 40


def commands(sample):
    """Who ran what, in order."""
    ran = (a for a in committed_actions(sample) if a.ran and "cmd" in a.arguments)
    return [(action.agent, action.arguments["cmd"]) for action in ran]


def generated_agent(random, ran, names, depth=0, **options):
    """Its commands repeat, fail, crash or do not parse, and it may lose its history."""
    name, tools, turns, serial = f"agent{next(names)}", [], [], count()

    def call():
        kind = random.choice(["plain"] * 4 + ["same", "long", "fail", "provider", "bad", "sub"])
        cmd = f"{kind} {name} {next(serial)}"
        if kind == "sub" and depth < 2:
            sub_name, sub = generated_agent(random, ran, names, depth + 1, **options)
            if random.random() < 0.5:
                tools.append(as_tool(sub))
                return sub_name, {"input": "Go on."}
            tools.append(handoff(sub, **random.choice([{}, {"output_filter": None}, LAST_ONLY])))
            return f"transfer_to_{sub_name}", {}
        if kind == "bad":
            return random.choice([("sh", {"wrong": cmd}), ("unknown", {"wrong": cmd})])
        if random.random() < 0.01:
            return run(f"crash {cmd}")
        cmd = {"same": "ls", "long": cmd * 20}.get(kind, cmd)
        return run(cmd, "provider" if kind == "provider" else "sh")

    for _ in range(random.randint(1, 6 - 2 * depth)):
        turns.append([call() for _ in range(random.choice([1, 1, 2, 3]))])
    history = random.choice(
        [None, None, "truncate", CompactionTrim, CompactionEdit, CompactionSummary]
    )
    if history == "truncate":
        turns.insert(random.randint(len(turns) // 2, len(turns)), OVERFLOW)
        options = options | {"truncation": "auto"}
    elif history:
        kept = {"keep_tool_uses": 0, "keep_tool_inputs": False} if history is CompactionEdit else {}
        options = options | {"compaction": history(threshold=900, memory=False, **kept)}
    return name, agent(name, turns, ran, tools, **options)


LAST_ONLY = {"output_filter": last_message}


def check_generated_agents(folder, seeds):
    ran = {seed: [] for seed in seeds}
    agents = {
        seed: generated_agent(Random(seed), ran[seed], count(), reuses_ids=seed % 3 == 0)[1]
        for seed in seeds
    }
    log = read_eval_log(run_agents(folder, agents).location, resolve_attachments=True)
    seen = Counter()
    for sample in log.samples:
        assert Counter(commands(sample)) == Counter(ran[sample.id]), sample.id
        for name, _ in ran[sample.id]:  # agents that run side by side may overtake each other
            ours, theirs = (
                [c for a, c in r if a == name] for r in (commands(sample), ran[sample.id])
            )
            assert ours == theirs, sample.id
        actions = committed_actions(sample)
        assert [action.index for action in actions] == list(range(len(actions)))
        executed = [e for e in sample.events if e.event == "tool"]
        assert len([a for a in actions if a.function != "code"]) >= len(executed), sample.id
        seen.update(note.code for note in diagnostics(sample))
        seen.update("nested" for action in actions if action.agent != "agent0")
        seen.update("trimmed" for a in actions if a.agent == "agent0" and a.position is None)
    return seen


def test_every_call_that_a_generated_agent_executed_is_a_committed_action_exactly_once(tmp_path):
    seen = check_generated_agents(tmp_path, range(1, GENERATED + 1))
    assert {"nested", "trimmed", "compacted", "error", "unrun_actions"} <= seen.keys()
    assert "left_out_calls" not in seen
