"""Everything over Inspect's .eval archives.

`storage` finds, reads and writes archives. `sample` and `verdicts` say what a sample in one
means, with the help of `reads`. The rest stand on those:

    sealed, importing, verify    a study's answers, into archives and back
    index, transcripts           ls, cost, index and show
    monitors                     scoring actions through the engine
    sabotage                     safety at an audit budget, and the leaderboard
    solutions                    scripts of solved tasks, and replay
"""
