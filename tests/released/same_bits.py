"""Show that two checkouts of qarl train to the same bits.

    python tests/released/same_bits.py --out before.json        # with one checkout installed
    python tests/released/same_bits.py --against before.json    # with the other

It trains tiny models through the public API, and takes digests of the weights, the checkpoint's tensors, the responses
and every metric but the times. Keys that only the second checkout writes are no difference. Floats depend on the CPU
and on the versions of torch and transformers, so run both commands on one machine.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import io
import json
import logging
import os
import socket
import string
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from safetensors import deserialize

TESTS = Path(__file__).resolve().parents[1]
THREADS = "2"

USUAL = {
    "data": [{"question": f"What is {n} + {n}?", "answer": str(2 * n)} for n in range(8)],
    "reward": f"{Path(__file__).resolve()}:parity",
    "reward_workers": 1,
    "device": "cpu",
    "steps": 2,
    "prompts_per_step": 3,
    "samples_per_prompt": 4,
    "max_new_tokens": 12,
    "stop": list(string.ascii_lowercase),  # So that responses have different lengths.
    "lr": 1e-3,
}
EVALUATION = {"eval_data": [{"question": f"What is {n} times 3?", "answer": str(3 * n)} for n in range(4)]}
WIDE_BAND = {"tbpo_eps_high": 0.2, "tbpo_delta_low": 0.2, "tbpo_delta_high": 0.2}
SCHEDULE = {"steps": 3, "warmup_steps": 2, "decay_steps": 2, "weight_decay": 0.1}

# Each case is a model family and the settings that differ from the usual ones.
ONE_PROCESS = {
    "llama-w8a8": ("llama", SCHEDULE),
    "llama-w4a16": ("llama", {"scheme": "w4a16", "temperature": 0.7}),
    "qwen2-w4a8": ("qwen2", {"scheme": "w4a8", "head_scheme": "w8a8", "scale_rule": "absmax"}),
    "qwen3-fp8": ("qwen3", {"scheme": "fp8", "unquantized": ["down_proj"]}),
    "qwen3-bf16": ("qwen3", {"scheme": "bf16", "objective": "gspo", "updates_per_step": 2}),
    "qwen3-moe": ("qwen3_moe", {}),
    "granite-moe": ("granitemoe", {"scheme": "w4a16"}),
    "lora": ("qwen2", {"lora_rank": 2}),
    "lora-moe": ("qwen3_moe", {"lora_rank": 2, "scheme": "w4a16", "kl_coef": 0.1}),
    "narrow-band": ("llama", {"updates_per_step": 3, "lr": 1e-5}),
    "wide-band": ("llama", {"updates_per_step": 3} | WIDE_BAND),
    "muon": ("granitemoe", {"optimizer": "muon"}),
    "bf16-learner": ("llama", {"learner": "bf16", "objective": "grpo", "correction": "tis", "updates_per_step": 3}),
    "kl": ("llama", {"kl_coef": 0.1, "updates_per_step": 2, "truncated": "mask"} | WIDE_BAND),
    "dapo": ("llama", {"objective": "dapo", "samples_per_prompt": 2, "overlong_tokens": 4}),
    "dr-grpo": ("llama", {"objective": "dr-grpo", "truncated": "zero"}),
    "micro-batches": ("qwen2", {"micro_batch_tokens": 40, "updates_per_step": 2, "lr": 1e-5}),
    "recompute": ("qwen3_moe", {"recompute_activations": True}),
    "small-cache": ("llama", {"kv_cache_gib": 1e-4, "max_new_tokens": 80, "stop": [], "prefill_tokens": 16}),
    "evaluation": ("llama", EVALUATION | {"eval_every": 1, "eval_samples": 2, "reward": ["math", USUAL["reward"]]}),
}
TWO_RANKS = {
    "ranks-dense": ("qwen2", EVALUATION | WIDE_BAND | {"updates_per_step": 2, "micro_batch_tokens": 40}),
    "ranks-moe": ("qwen3_moe", {"scheme": "w4a16", "optimizer": "muon"}),
    "ranks-lora": ("llama", {"lora_rank": 2, "kl_coef": 0.1}),
}
CASES = ONE_PROCESS | TWO_RANKS


def parity(completion_ids, **_):
    return [float(sum(ids) % 2) for ids in completion_ids]


def make_models(root, names):
    import transformers

    sys.path.insert(0, str(TESTS))
    import tiny

    transformers.logging.disable_progress_bar()
    for family in {CASES[name][0] for name in names}:
        tiny.save(root / "models" / family, family)


def train(root, names):
    import qarl

    logging.basicConfig(level=logging.ERROR)
    is_later = importlib.util.find_spec("qarl.calibrate") is not None
    released = {"calibration": "none", "backward": "float", "kv_cache": "bf16"} if is_later else {}
    for name in names:
        family, settings = CASES[name]
        with contextlib.redirect_stderr(io.StringIO()):  # The progress lines.
            qarl.train(model=root / "models" / family, out=root / name, **USUAL | released | settings)


def train_on_two_ranks(root, names):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [*torchrun, *address, __file__, "--as-rank", str(root), "--only", *names]
    subprocess.run(command, env=environment, check=True)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def tensor_digests(folder):
    """A tensor that is split among ranks has a piece in several files."""
    pieces = defaultdict(bytes)
    for path in sorted(folder.glob("*.safetensors")):
        for name, tensor in deserialize(path.read_bytes()):
            pieces[name] += bytes(tensor["data"])
    return {name: digest(pieces[name]) for name in sorted(pieces)}


def columns(paths):
    """Each key of some JSON Lines files, with its value in every line."""
    rows = [json.loads(line) for path in sorted(paths) for line in path.read_text().splitlines()]
    keys = sorted(set().union(*rows))
    return {key: [row.get(key) for row in rows] for key in keys}


def describe(run):
    responses = columns(run.glob("rollouts/*.jsonl"))
    metrics = columns([run / "metrics.jsonl"])
    return {
        "responses": {key: digest(json.dumps(values).encode()) for key, values in responses.items()},
        "metrics": {key: values for key, values in metrics.items() if not key.startswith("time/")},
        "weights": tensor_digests(run / "model"),
        "checkpoint": tensor_digests(max(run.glob("checkpoints/step-*"))),
    }


def differences(before, now):
    """One line for each part of a case that differs."""
    for part, values in before.items():
        changed = [key for key, value in values.items() if now[part].get(key) != value]
        if part == "metrics":
            yield from (f"{key}: {values[key]} is now {now[part].get(key)}" for key in changed)
        elif changed:
            yield f"{part}: {len(changed)} of {len(values)} differ or are missing: {', '.join(changed[:3])}"


def compare(before, now):
    """Prints what differs, and returns whether all is the same."""
    same = 0
    for name in now:
        lines = list(differences(before[name], now[name])) if name in before else ["not recorded"]
        same += not lines
        for line in lines:
            print(f"{name}: {line}")
    print(f"{same} of {len(now)} cases have the same bits.")
    return same == len(now)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--out", type=Path, metavar="FILE", help="write the digests here")
    action.add_argument("--against", type=Path, metavar="FILE", help="compare with these digests")
    action.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="NAME", help=f"of {', '.join(CASES)}")
    parser.add_argument("--ranks", action="store_true", help="add the cases on two ranks")
    args = parser.parse_args()
    names = args.only or list(CASES if args.ranks else ONE_PROCESS)
    if args.as_rank:
        train(args.as_rank, names)
        return 0

    before = json.loads(args.against.read_text()) if args.against else None
    # The backward's sums depend on the thread count, which torch reads when it is imported.
    os.environ["OMP_NUM_THREADS"] = THREADS
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        make_models(root, names)
        train(root, [name for name in names if name in ONE_PROCESS])
        if on_ranks := [name for name in names if name in TWO_RANKS]:
            train_on_two_ranks(root, on_ranks)
        now = {name: describe(root / name) for name in names}
    if args.out:
        args.out.write_text(json.dumps(now, indent=1))
        return 0
    return 0 if compare(before, now) else 1


if __name__ == "__main__":
    sys.exit(main())
