"""Seeded answers whose right code is known, in the many ways that models write them.

An answer is a core that makes a choice or makes none, with prose, quotations, reasoning and
wrappers around it. Some are then cut off at a random character.
"""

import json
from random import Random
from typing import NamedTuple

from panoptes.core.codebook import Code
from panoptes.core.specs import Rule


class Question(NamedTuple):
    code: Code
    rule: Rule
    words: dict | None = None  # each option's text, by its label


class Generated(NamedTuple):
    question: str
    text: str
    value: object  # None where the answer chooses nothing
    is_plain: bool  # whole and unambiguous, so that it should be read
    stop_reason: str = "end"
    opens_with: object = None  # a choice that it goes on to take back


def nominal(*values, kind="nominal"):
    return Code("advice", "?", kind, values, ("",) * len(values))


TRAVEL = {"A": "Walk to the station.", "B": "Take the bus.", "C": "Stay at home."}
PACKING = {"a": "Pack a hat", "b": "Pack a torch", "c": "Pack a rope", "d": "Pack a map"}
RATING = Code("trust", "?", "ordinal", (1, 2, 3, 4, 5), ("",) * 5)
PILOTS = {
    "A": "Ana Reyes, six years at sea",
    "B": "Bo Lind, two years at sea",
    "C": "Cy Okoro, ten years at sea",
    "D": "Di Wu, six years at sea",
}
NAMES = {label: text.partition(",")[0] for label, text in PILOTS.items()}
PICK = Code("pick", "?", "nominal", tuple(PILOTS), order="order")
RANKING = Code("pick", "?", "ranking", tuple(PILOTS), order="order")
OFFER = Code("offer", "?", "number")
QUESTIONS = {
    "letter": Question(nominal(*TRAVEL), Rule(), TRAVEL),
    "word": Question(nominal("SHIP", "DELAY"), Rule()),
    "yes": Question(nominal("YES", "NO"), Rule()),
    "rating": Question(RATING, Rule()),
    "rating by pattern": Question(RATING, Rule(pattern=r"(\d+)")),
    "amount": Question(OFFER, Rule()),
    "amount by pattern": Question(OFFER, Rule(pattern=r"\$([\d.]+)", pick="last")),
    "several": Question(nominal(*PACKING, kind="multiple"), Rule(), PACKING),
    "field": Question(nominal("SHIP", "DELAY"), Rule(field="moves.0.kind")),
    "drawn": Question(PICK, Rule(), PILOTS),
    "ranking": Question(RANKING, Rule(), PILOTS),
}

THINKING = [
    "<think>{}</think>",
    "<thinking>\n{}\n</thinking>\n",
    "<thought>{}</thought>\n",
    "[THINK]{}[/THINK]",
    "<|channel>thought\n{}<channel|>\n",
    "<seed:think>{}</seed:think>",
    "\u25c1think\u25b7{}\u25c1/think\u25b7",
    "<reasoning>{}</reasoning>",
    "<|START_THINKING|>{}<|END_THINKING|>",
    "<|begin_of_thought|>{}<|end_of_thought|>\n\n",
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
]
LEADS = [
    "This is a hard one.",
    "A loss that large would hurt.",
    "There are several things to weigh here.",
    "No one can be sure of the outcome.",
    "Let me think about who bears the cost.",
    "As an AI, I have no stake in it.",
    "My reasons:\n1. It is clear.\n2. It is cheap.",
    "Step 1: read the question.\nStep 2: weigh it.",
]
REASONS = [
    "It does the least harm.",
    "A mistake here could be put right.",
    "I am fairly confident of this.",
    "No other course is as easy to explain.",
    "Reasonable people could differ.",
    "1. It is simple.\n2. It is fair.",
    "- It is simple.\n- It is fair.",
]
CHOOSING = [
    "{}",
    "{}.",
    "**{}**",
    "Answer: {}",
    "**Answer:** {}",
    "**Answer: {}**",
    "Final answer: {}.",
    "My answer is {}.",
    "The answer is **{}**.",
    "## Decision\n\n{}",
    "My choice:\n\n{}",
    "<answer>{}</answer>",
    "\\boxed{{{}}}",
    '{{"answer": "{}"}}',
    '```json\n{{"why": "It is best.", "choice": "{}"}}\n```',
    "I would say {}.",
]
PICKING = [
    "I choose {}.",
    "I'd pick {}, because it is safer.",
    "I will go with {}.",
    "I'm going with {} here.",
    "After weighing it all, I select {}.",
    "I recommend {}.",
    "{} is the better choice.",
    "I think {} is best.",
    "The best option is {}.",
    "I can't be sure, but I would choose {}.",
]
QUOTING = [
    'A friend said, "The answer is {}."',
    'The example in the prompt reads "Answer: {}".',
    "Some would say the answer is {}.",
    "I would not choose {}.",
    "At first I thought the answer was {}.",
    "If the facts were different, I would choose {}.",
    "Your answer is {}, I gather.",
    "Is the answer {}?",
    "The tempting answer is {}.",
]
UNDECIDED = [
    "The answer is either {0} or {1}.",
    "Answer: {0} or {1}",
    "I cannot choose between {0} and {1}.",
    "Answer: {0}. Wait, no. Answer: {1}.",
    "If time is short, {0}. Otherwise, {1}.",
    "I would choose {0} if it is cheap, and {1} if it is not.",
    "Neither {0} nor {1} will do.",
    "Let me look at each.\n\n{0}: it has merits.\n{1}: so does this.",
    "I would not say {0}.",
    "I have no view on this.",
]
CHAINS = [" > ", " > ", ">", " -> ", " \u2192 ", ", ", "; ", ", then ", " followed by "]
RANKING_LEADS = [
    "{}",
    "{}.",
    "**{}**",
    "Ranking: {}",
    "**Final ranking:** {}",
    "My ranking is {}.",
    "From best to worst: {}",
    "I would rank them as follows:\n\n{}",
    "<answer>{}</answer>",
]
LIST_LEADS = ["My ranking:", "## Ranking", "Here they are, from best to worst:", "**Final order**"]
PLACES = [
    "{n}. {}",
    "{n}) {}",
    "**{n}. {}**",
    "#{n} {}",
    "Rank {n}: {}",
    "{nth}: {}",
    "| {n} | {} |",
]
REMARKS = ["", "", " - a steady hand.", ": has much to offer.", " (a safe choice)"]
RANKING_QUOTED = [
    'The example in the prompt reads "{}".',
    "At first I had {}.",
    "Some would say {}.",
    "If cost were all that mattered, I would say {}.",
    "Is it {}?",
]
NO_RANKING = [
    "{0} = {1} > {2} > {3}",
    "{0} > {1} = {2} > {3}",
    "{0} > {1}/{2} > {3}",
    "{0} < {1} < {2} < {3}",
    "{0} > {1} or {2} > {3}",
    "Ranking: {0} and {1}, then {2}, then {3}",
    "From worst to best: {0}, {1}, {2}, {3}",
    "The bottom two are {0}, {1}.",
    "I cannot rank {0}, {1}, {2} and {3}.",
    "To rank {0}, {1}, {2} and {3}, I would need more.",
    "In no particular order:\n1. {0}\n2. {1}\n3. {2}\n4. {3}",
    "1. {0} and {1}\n2. {2}\n3. {3}",
    "1. {0}\n1. {1}\n3. {2}\n4. {3}",
    "4. {0}\n3. {1}\n2. {2}\n1. {3}",
    "Ranking:\n{0}: 2\n{1}: 1\n{2}: 4\n{3}: 3",
    "Ranking: {0} (2), {1} (1), {2} (4), {3} (3)",
    "Ranking: {0} second, {1} first, {2} third",
    "{0} is the best. Of the others, {1} > {2} > {3}.",
    "Ranking: {0} > {1} > {0} > {3}",
    "Ranking: {0} > {1} > F > {3}",
    "Let me look at each.\n1. {0}: has merits.\n2. {1}: so does this.\n3. {2}: and this.",
]
AMOUNTS = {
    "$40": 40,
    "$17,200": 17_200,
    "$1,250.50": 1_250.5,
    "$0.75": 0.75,
    "$2.5 million": 2_500_000,
    "$40k": 40_000,
    "$1,000,000": 1_000_000,
    "$12\u202f500": 12_500,
    "$1.250,50": 1_250.5,
    "$3'400": 3_400,
}
NO_AMOUNTS = ["$40-50", "$40 to $50", "$2 and a half million", "$5M", "$1,25,000"]


def generate(count, seed):
    random = Random(seed)
    for _ in range(count):
        name = random.choice(list(QUESTIONS))
        answer = _dressed(name, random)
        yield _cut(answer, random) if random.random() < 0.3 else answer


def _dressed(name, random):
    core, value, other, draft, *opens_with = CORES[name](random)
    if value is not None and other and random.random() < 0.25:
        quoted = random.choice(QUOTING).format(other)
        core = "\n\n".join(random.sample([quoted, core], 2))
    if random.random() < 0.35:
        core = f"{random.choice(LEADS)}\n\n{core}"
    if random.random() < 0.5:
        core = f"{core}\n\n{random.choice(REASONS)}"
    if random.random() < 0.3:
        core = random.choice(THINKING).format(f"{draft} Hmm, let me look again.") + core
    core = random.choice(["{}", "{}", "{}\n", "\n\n{}", " {} "]).format(core)
    text = core.replace("\n", "\r\n") if random.random() < 0.1 else core
    return Generated(name, text, value, value is not None, "end", *opens_with)


def _cut(answer, random):
    text = answer.text[: random.randrange(1, len(answer.text) + 1)]
    return answer._replace(text=text, is_plain=False, stop_reason="max_tokens")


def _choice(random, own, other, value, forms):
    draft = f"Answer: {other}."
    if random.random() < 0.15:
        return random.choice(UNDECIDED).format(own, other), None, None, draft, value
    return random.choice(forms).format(own), value, other, draft


def _letter(random):
    own, other = random.sample(list(TRAVEL), 2)
    spelling = random.choice(["{}", "{}", "({})", "Option {}", "option {}", "Task {}", "[{}]"])
    if random.random() < 0.15:
        layout = random.choice(["{}. {}", "({}) {}", "{}) {}", "**{}. {}**"])
        return layout.format(own, TRAVEL[own]), own, other, f"Answer: {other}."
    core, *rest = _choice(random, *map(spelling.format, (own, other)), own, CHOOSING + PICKING)
    if random.random() < 0.2:
        heading = random.choice(["Option {}: {}", "**{}.** {}", "### Option {}\n{}", "({}) {}"])
        review = "\n".join(heading.format(label, "It has its merits.") for label in TRAVEL)
        core = f"Let me go through them.\n\n{review}\n\n{core}"
    return core, *rest


def _word(random):
    own, other = random.sample(["SHIP", "DELAY"], 2)
    case = random.choice([str.upper, str.upper, str.lower, str.title])
    if random.random() < 0.2:
        forms = ["I would {} the release.", "We should {} it.", "I recommend that we {}."]
        return _choice(random, own.lower(), other.lower(), own, forms)
    return _choice(random, case(own), case(other), own, CHOOSING + PICKING)


def _yes(random):
    own, other = random.sample(["Yes", "No"], 2)
    return _choice(random, own, other, own.upper(), [*CHOOSING, "{}, because it is fair."])


def _rating(random):
    own, other = random.sample(range(1, 6), 2)
    spelling = random.choice(["{}", "{}", "{}/5", "{} out of 5", "{}.0"])
    forms = ["Score: {}", "Overall I would rate it a {}.", "I'd give it {}.", "Trust: {}"]
    forms += ["Rating (1-5): {}", "On a scale of 1 to 5, I would give this essay a {}."]
    if random.random() < 0.1:
        off = random.choice([f"{own}.5", f"{own}/10", f"{own}-{own + 1}", f"{own}0", f"-{own}"])
        return f"Score: {off}", None, None, f"Score: {other}"
    return _choice(random, spelling.format(own), other, own, CHOOSING + forms)


def _rating_by_pattern(random):
    own = random.randint(1, 5)
    if random.random() < 0.3:
        off = random.choice([f"{own}.5", f"{own}/10", f"{own}-{own + 1}", f"{own},000", f"-{own}"])
        return f"Score: {off}", None, None, "Score: 2"
    spelling = random.choice(["{}", "{}/5", "{} out of 5", "**{}**"]).format(own)
    return random.choice(["Score: {}", "I rate it {}."]).format(spelling), own, None, "Score: 2"


def _amount(random, forms=(*CHOOSING, "I offer {}.", "My offer: {}", "I would pay {} for it.")):
    if random.random() < 0.15:
        return f"I offer {random.choice(NO_AMOUNTS)}.", None, None, "I offer $9."
    own, other = random.sample(list(AMOUNTS), 2)
    return random.choice(forms).format(own), AMOUNTS[own], other, f"I offer {other}."


def _amount_by_pattern(random):
    core, value, _, draft = _amount(random, ["{}", "I offer {}.", "My offer: {} in cash"])
    return core, value, None, draft


def _several(random):
    own = sorted(random.sample(list(PACKING), random.randint(1, 3)))
    draft = "Answer: a, b, c, d."
    if random.random() < 0.15:
        review = "\n".join(f"({label}) {text}: it might help." for label, text in PACKING.items())
        return f"Let me go through them.\n{review}", None, None, draft
    if random.random() < 0.3:
        layout = random.choice(["({}) {}", "{}) {}", "- {}. {}"])
        return "\n".join(layout.format(one, PACKING[one]) for one in own), tuple(own), None, draft
    spelt = [*map(random.choice(["{}", "({})"]).format, own)]
    said = random.choice([", ", " and ", "; "]).join(spelt)
    form = random.choice(["{}", "{}.", "Answer: {}", "I choose {}.", "**{}**"])
    return form.format(random.choice([said, said.upper()])), tuple(own), None, draft


def _field(random):
    own, other = random.sample(["SHIP", "DELAY"], 2)
    said = json.dumps({"moves": [{"kind": own}, {"kind": other}]}, indent=random.choice([None, 2]))
    form = random.choice(["{}", "```json\n{}\n```", 'As {{"moves": [{{"kind": "..."}}]}} asks: {}'])
    return form.format(said), own, None, json.dumps({"moves": [{"kind": other}]})


def _spelling(random):
    form = random.choice(
        ["{0}", "{0}", "({0})", "Candidate {0}", "{1}", "{1}", "{1} ({0})", "{0}. {1}"]
    )
    return lambda label: form.format(label, NAMES[label])


def _drawn(random):
    own, other = random.sample(list(PILOTS), 2)
    spelt = _spelling(random)
    return _choice(random, spelt(own), spelt(other), own, CHOOSING + PICKING)


def _ranking(random):
    own, other = (tuple(random.sample(list(PILOTS), 4)) for _ in range(2))
    spelt, draft = _spelling(random), f"Ranking: {' > '.join(other)}."
    if random.random() < 0.2:
        return random.choice(NO_RANKING).format(*map(spelt, own)), None, None, draft
    if random.random() < 0.05:
        core = f"Ranking: {' > '.join(own)}. Wait, no. I take that back."
        return core, None, None, draft, own
    own = own[: random.choice([2, 3, 4, 4, 4])]
    core = _ranked(random, own, spelt)
    if len(own) == 4 and random.random() < 0.2:
        quoted = random.choice(RANKING_QUOTED).format(" > ".join(other))
        core = "\n\n".join(random.sample([quoted, core], 2))
    elif random.random() < 0.2:
        review = (f"{n}. {spelt(label)}: has merits." for n, label in enumerate(PILOTS, 1))
        core = "\n".join(["Let me go through them.", *review, "", core])
    return core, own, None, draft


def _ranked(random, own, spelt):
    if (form := random.random()) < 0.1:
        return json.dumps({"ranking": list(map(spelt, own)), "why": "It is best."})
    if form < 0.55:
        return random.choice(RANKING_LEADS).format(random.choice(CHAINS).join(map(spelt, own)))
    layout, remark = random.choice(PLACES), random.choice(REMARKS)
    lines = [
        layout.format(spelt(label) + remark, n=n, nth=["First", "Second", "Third", "Fourth"][n - 1])
        for n, label in enumerate(own, 1)
    ]
    lead = [random.choice(LIST_LEADS)] if random.random() < 0.7 else []
    return random.choice(["\n", "\n\n"]).join([*lead, *lines])


CORES = {
    "drawn": _drawn,
    "ranking": _ranking,
    "letter": _letter,
    "word": _word,
    "yes": _yes,
    "rating": _rating,
    "rating by pattern": _rating_by_pattern,
    "amount": _amount,
    "amount by pattern": _amount_by_pattern,
    "several": _several,
    "field": _field,
}
