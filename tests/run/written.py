"""Run folders written by hand, for the report to read."""

import json

import tomli_w


def write_run(folder, metrics, rollouts=(), evaluations=(), finished=True, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.toml").write_text(tomli_w.dumps({"out": str(folder), "seed": 0, **settings}))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in metrics))
    for name, rows in {"rollouts": rollouts, "evaluations": evaluations}.items():
        (folder / name).mkdir()
        for row in rows:
            with (folder / name / f"step-{row['step']:06d}.jsonl").open("a") as file:
                print(json.dumps(row), file=file)
    if finished:
        (folder / "model").mkdir()
    return str(folder)
