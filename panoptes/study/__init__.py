"""The study folder: reading specs and tables, reading and appending logs."""

# The studies under specs/ that `init` can copy. They are listed here so that `--help` loads little.
EXAMPLES = {
    "ca_geo": "four factors, an exclusion and a codebook",
    "table": "a table of items x question forms x option orders",
    "two_turn": "a 2x2x2 study with a follow-up and structured answers",
    "sycophancy": "a challenge that depends on the first answer",
    "game": "a repeated prisoner's dilemma against scripted opponents",
    "image_and_tool": "a chart to read, and a tool to check it with",
    "conjoint": "a choice between two profiles with drawn attributes",
    "ranking": "an audit of rankings, with names from three groups",
    "questionnaire": "a questionnaire whose items are scored as scales",
    "control": "an agent task to monitor (needs the evals extra)",
}
