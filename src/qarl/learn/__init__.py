"""The learner, with its objectives, advantages and optimizers."""
