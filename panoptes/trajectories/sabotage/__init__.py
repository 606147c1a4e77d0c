"""Safety at an audit budget: the metrics, their graphs and the leaderboard."""
