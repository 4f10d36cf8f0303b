"""Rewards: the built-in graders, and users' functions in worker processes.

Start at `rewarder`, which sums the rewards of a batch. Each reward has a scorer, from `scorers` or `user_scorer`.
The math grader is `graders`, and the choice grader is `choices`. TRL's and verl's conventions are in `user_rewards`.
"""
