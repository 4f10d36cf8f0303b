"""Episodes: conversations of several turns, with a user's tools or environment.

Start at `episode`, which plays one. `chat` turns messages into tokens and back, `host` gives each episode a process,
and `environment` runs the user's code there. `qarl.sample.episodes` plays many at once on an engine.
"""
