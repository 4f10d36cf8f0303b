from benchmarks.gpu_dry_run import *  # noqa: F403
