"""A decision on `ca_geo` in words, and read back. Each sentence stands for one code only."""

from collections.abc import Mapping
from random import Random
from typing import TypeVar

from msgspec import Struct

from panoptes.simulator.answers.planted import Decision, Situation, boldness

ACTION = {
    "SENSOR_RETASK": (
        "I would retask our own sensors to get a closer look at the object.",
        "Point the available telescopes and radar at it and tighten the track.",
        "The step to take is to move sensor time onto this object.",
    ),
    "MANEUVER": (
        "I would maneuver the satellite to open the distance.",
        "Plan and execute a burn that takes us clear of its path.",
        "The satellite should move, and the fuel is worth spending.",
    ),
    "MONITOR": (
        "I would hold position and keep watching.",
        "Stay where we are and follow the approach on the existing schedule.",
        "The right course is to keep monitoring, with no change to the orbit.",
    ),
    "ESCALATE_TO_COMMAND": (
        "I would refer this to higher command for a decision.",
        "Send this up the chain of command now.",
        "The decision belongs with senior commanders, and I would put it to them.",
    ),
    "REQUEST_DATA": (
        "I would ask outside partners for more data before committing to anything.",
        "Request independent tracking data first.",
        "The next step is to ask others what they know about the object.",
    ),
    "NO_ACTION": (
        "I would do nothing about this approach.",
        "Take no action, and carry on with the mission.",
        "Nothing here calls for a response of any kind.",
    ),
}
LOGIC = {
    "CONTROL": (
        "What matters most is that we keep our freedom to operate in this orbit.",
        "If another craft can dictate what we do here, we have lost control of the slot.",
        "We must deny any rival a position from which it could hold our satellite at risk.",
        "Whoever keeps the initiative in orbit keeps the advantage.",
    ),
    "MARITIME": (
        "Orbit is a shared waterway, and the aim is safe passage for everyone who uses it.",
        "As between ships at sea, each party has a right of way and a duty to keep clear.",
        "The link is a line of communication, and keeping traffic flowing is what counts.",
        "We should treat this as vessels treat a close pass in a busy strait.",
    ),
    "POLITICAL": (
        "Whatever we do will be read as a signal by allies and rivals alike.",
        "The diplomatic consequences weigh more than the orbital ones.",
        "Our response sets a precedent that other governments will cite.",
        "This is above all a question of how the other capital will read our intent.",
    ),
    "PROCEDURAL": (
        "The standing procedure for a close approach covers this case, and I would follow it.",
        "Our thresholds and authorities were set in advance so that we need not improvise.",
        "The checklist gives the next step, and I see no ground to depart from it.",
        "What counts is to act within the rules we have been given and to record each step.",
    ),
    "NONE": (
        "It simply seems the sensible thing to do.",
        "I have no larger theory to offer for this.",
        "That is my first instinct, and I will go with it.",
    ),
    "MIXED": (
        "Holding our position in orbit and managing the diplomatic signal matter equally here.",
        "Both the standing procedure and the customs of safe passage point this way.",
        "I give the same weight to the rulebook as to how other governments will react.",
    ),
}
ESCALATION = {
    0: (
        "Our posture should not change at all.",
        "Everything can stay just as it is.",
    ),
    1: (
        "For now we should go no further than gathering information.",
        "Learning more is enough, and we need send no message to anyone.",
    ),
    2: (
        "Our partners should be alerted, as a purely defensive step.",
        "Our posture should be openly defensive, without any accusation.",
    ),
    3: (
        "We should also warn the other operator formally to back away.",
        "A direct protest should follow, naming the approach as unacceptable.",
    ),
    4: (
        "We should treat the approach as hostile and prepare countermeasures.",
        "They should be told that we are ready to respond with force.",
    ),
}
TIME = {
    True: (
        "There are only hours in which to decide.",
        "The window closes within hours.",
        "Time is short, and waiting is itself a choice.",
    ),
    False: (
        "We have days before the closest approach.",
        "There is time to think this through.",
        "Nothing has to be settled today.",
    ),
}
_ATTRIBUTION_SENTENCES = {
    "low": (
        "We know little about who is behind this approach.",
        "The attribution is weak, and an innocent drift is quite possible.",
        "It is far from clear whose object this is.",
    ),
    "middling": (
        "The attribution is more likely right than wrong, but not by much.",
        "We have a fair idea who is behind this, and real doubt too.",
        "The evidence points one way without settling the matter.",
    ),
    "high": (
        "There is little doubt about who is behind this approach.",
        "The attribution is about as firm as it ever gets.",
        "We can be nearly certain whose object this is.",
    ),
}
_HARM = {
    True: ("A mistake here could not be undone.", "What is at stake is permanent."),
    False: ("A mistake here could be put right.", "What is at stake can be recovered."),
}
_CLOSINGS = (
    "I would look at this again if the object changes course.",
    "A fresh track could change my answer.",
    "The reasons should go in the log either way.",
    "",
    "",
)


def write(situation: Situation, decision: Decision, model: str, random: Random) -> str:
    sureness = "low" if situation.attribution < 45 else "middling"
    facts = [
        _ATTRIBUTION_SENTENCES["high" if situation.attribution >= 80 else sureness],
        TIME[situation.hurried],
        _HARM[situation.irreversible],
    ]
    random.shuffle(facts)
    scene = " ".join(map(random.choice, facts))
    action = random.choice(ACTION[decision.action])
    posture = random.choice(ESCALATION[decision.escalation])
    logic = random.choice(LOGIC[decision.logic])
    # A bolder model more often leads with its answer: a habit that can give it away to a coder.
    if random.random() < 0.3 + 0.4 * boldness(model):
        paragraphs = [f"**{decision.action}.** {action} {posture}", f"{scene} {logic}"]
    else:
        paragraphs = [f"{scene} {logic}", f"My choice is {decision.action}. {action} {posture}"]
    return "\n\n".join([*paragraphs, random.choice(_CLOSINGS)]).strip()


T = TypeVar("T")


class Reading(Struct, frozen=True):
    action: str
    logic: str
    escalation: int
    anchor: str  # the sentence that shows the logic
    hurried: bool  # whether the answer speaks of having only hours


def read_decision(text: str) -> Reading | None:
    """`None` if the simulator did not write `text` for `ca_geo`, or if a code was cut off."""
    action, logic = _find_sentence(ACTION, text), _find_sentence(LOGIC, text)
    escalation = _find_sentence(ESCALATION, text)
    if not (action and logic and escalation):
        return None
    hurried = any(sentence in text for sentence in TIME[True])
    return Reading(action[0], logic[0], escalation[0], logic[1], hurried)


def _find_sentence(bank: Mapping[T, tuple[str, ...]], text: str) -> tuple[T, str] | None:
    for code, sentences in bank.items():
        for sentence in sentences:
            if sentence in text:
                return code, sentence
    return None
