"""The data model, defined once. It does no I/O, and needs only the standard library and msgspec.

The nouns, in the order in which a study meets them:

- `specs`: what the TOML files say. A *study* names models, coders and *families* of scenarios.
- `vignettes`: a family crosses the *levels* of its *factors*. Each combination is a *condition*,
  and its text is a *vignette*. An *order* is a factor whose levels arrange some *options*.
- `sources`: a *cell* is one vignette, put to one model in one *epoch* (a repetition). A *source*
  yields one model's cells, and a *job* is the sources of one run.
- `calls`: a *call* is one request with its id. A cell makes a call for each *turn*.
- `records`: each answer is a line of a log, and so is each failure and each reservation of money.
  A *rehearsal* is a run in which the simulator answered in place of a provider.
- `answers`: the text, reasoning and JSON that an answer holds.
- `codebook`: a *code* is a question about an answer. A *coder* (a person, a rule or a model) gives
  it a value.
- `errors` has what a person is told, in the words of `text`. A *problem* is a fault in a study.
- `secrets` keeps tokens out of everything that is stored.
"""
