"""When does a sampler that differs from the learner hurt? A comparison on a very small model.

protocol.py says what is compared, task.py and model.py on what, and runs.py trains. real_model.py checks the headline
on SmolLM2, and report.py and figure.py read the results.
"""
