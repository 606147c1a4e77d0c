"""A sweep's cells. One that is all scripted text is a `Conversation`; any other is a `Match`.

A family's `Outline` and a vignette's levels make a `Setup`. A `Match` plays that against the log,
and so finds the next call, or for a reader the whole conversation.
"""
