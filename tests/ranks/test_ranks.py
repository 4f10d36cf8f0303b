"""Several ranks against one process, which the other tests hold to transformers and float64."""

import json
import math
import shutil
import string
from itertools import groupby

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ranks.launch import train_on
from safetensors.torch import load_file
from training.runs import HELD_OUT, PROBLEMS, SHORT, metrics, responses, reward

import qarl
from qarl.distributed.ranks import Ranks
from qarl.export.folder import export
from qarl.kernels.select import select_kernels
from qarl.model.folder import ModelFolder
from qarl.model.packing import own_share
from qarl.records import Rollout
from qarl.run.shards import shard_reader

USUAL = SHORT | {"data": PROBLEMS, "reward": reward("parity"), "steps": 1, "max_grad_norm": math.inf}
# Responses then end after 1 to 24 tokens.
UNEVEN = {"stop": list(string.ascii_lowercase), "max_new_tokens": 24, "micro_batch_tokens": 40, "prompts_per_step": 4}
TWO_TO_LEARN = {"reward": reward("one_group_differs"), "prompts_per_step": 8, "samples_per_prompt": 2}
# By chance, a single group's parities could all be equal.
ONE_GROUP = {"reward": reward("every_other"), "prompts_per_step": 1}
# The other cases have the room to sum their gradients once for each update.
EACH_MICRO_BATCH = {"gradient_sync": "micro-batch"}
CENTERED = {"learner": "bf16", "scheme": "w4a8", "objective": "grpo", "correction": "score-centering"}
CASES = {
    "dense": ("llama", {}, UNEVEN | {"eval_data": HELD_OUT[:2], "eval_temperature": 1.0, "eval_samples": 2}),
    # Of three ranks, the last gets no expert, and two get no prompt.
    "experts": ("qwen3_moe", {"num_experts": 4}, ONE_GROUP | {"scheme": "w4a16", "optimizer": "muon"}),
    "one-has-nothing": ("llama", {}, TWO_TO_LEARN | {"optimizer": "muon"}),
    "each-micro-batch": ("llama", {}, UNEVEN | EACH_MICRO_BATCH),
}
MORE_CASES = {
    "none-has-anything": ("llama", {}, {"reward": reward("constant")}),
    "one-idles": ("qwen3_moe", {}, TWO_TO_LEARN | EACH_MICRO_BATCH),
    "biases-and-head": ("qwen2", {}, {"scheme": "w4a8", "head_scheme": "w8a8", "recompute_activations": True}),
    "granite": ("granitemoe", {}, UNEVEN | {"scheme": "fp8", "objective": "dr-grpo", "head_scheme": "w8a8"}),
    "lora": ("qwen3_moe", {}, {"lora_rank": 2, "optimizer": "muon"}),
    "dynamic": ("qwen3", {}, {"objective": "dapo", "samples_per_prompt": 2, "prompts_per_step": 5, "scheme": "bf16"}),
    # The shared expert's gate has one row, so the other ranks hold none of it.
    "recurrent": ("qwen3_5_moe_text", {}, {"optimizer": "muon", "calibration": "auto"}),
    "offset-norms": ("gemma3_text", {}, {"calibration": "auto", "kv_cache": "int8", "reward": reward("every_other")}),
    "centered": ("llama", {}, UNEVEN | CENTERED | {"updates_per_step": 2, "lr": 0.0}),
    "baseline": ("llama", {}, {"learner": "bf16", "kl_coef": 0.1, "updates_per_step": 3, "lr": 0.0}),
}


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    """Gives the folders of a case on one process and on several, after one step, and after another on several."""
    root, done = tmp_path_factory.mktemp("ranks"), set()

    def folders(name, ranks):
        cases = CASES if name in CASES else MORE_CASES
        runs = {case: USUAL | {"model": tiny_model(f, **size)} | own for case, (f, size, own) in cases.items()}
        if (name, ranks) not in done:
            done.update((case, ranks) for case in cases)
            steps = [{"steps": 1}, {"steps": 2}]
            train_on(ranks, [run | s | {"out": root / f"{case}-{ranks}"} for case, run in runs.items() for s in steps])
        return qarl.train(**runs[name], out=root / f"{name}-1").path, root / f"{name}-{ranks}", runs[name]

    return folders


def state(out, step):
    folder, tensors = out / f"checkpoints/step-{step:06d}", {}
    for name, description in json.loads((folder / "checkpoint.json").read_text())["tensors"].items():
        dtype, bracket, shape = description.partition("[")
        tensors[name] = torch.empty(json.loads(bracket + shape), dtype=getattr(torch, dtype))
    shard_reader(folder)(tensors)
    return tensors


def assert_close(ours, theirs, tolerance, start=None):
    assert ours.keys() == theirs.keys()
    for name in ours:
        origin = (start or {}).get(name, 0)
        difference = (ours[name].double() - theirs[name].double()).norm()
        assert difference <= tolerance * (theirs[name].double() - origin).norm(), name


def assert_same_second_step(ours, theirs):
    """Each tensor is held to a share of how far that step moved it."""
    assert_close(state(ours, 2), state(theirs, 2), 0.25, start=state(theirs, 1))
    for out in (ours, theirs):
        folder = ModelFolder(out)
        masters = state(out, 2)
        assert all(torch.equal(folder.value(name), masters[f"masters.{name}"]) for name in folder.config.shapes)


each_case = pytest.mark.parametrize(
    ("name", "ranks"),
    [
        pytest.param(name, ranks, marks=[] if name in CASES and ranks == 3 else pytest.mark.slow)
        for ranks in (3, 2)
        for name in CASES | MORE_CASES
    ],
)


@each_case
def test_ranks_sample_and_log_what_one_process_does(trained, name, ranks):
    alone, together, _ = trained(name, ranks)
    assert responses(together, 1) == responses(alone, 1)
    for ours, theirs in zip(metrics(together), metrics(alone), strict=False):
        assert ours.keys() == theirs.keys()
        for key in ours:
            if key in ("grad_norm", "weights/flipped"):
                assert ours[key] == pytest.approx(theirs[key], rel=0.02)
            elif not key.startswith("time/") and not (key.startswith("eval/") and ours["step"]):
                assert ours[key] == theirs[key], key


@each_case
def test_their_gradient_agrees_within_rounding(trained, name, ranks):
    """After one update, AdamW's first moment and Muon's momentum are multiples of the gradient."""
    moments = [
        {key: value for key, value in state(out, 1).items() if key.endswith((".exp_avg", ".momentum"))}
        for out in trained(name, ranks)[:2]
    ]
    assert any(value.any() for value in moments[0].values()) == (name != "none-has-anything")
    # A key's bias moves all its scores alike, so its gradient is little but rounding.
    assert_close(*({k: v for k, v in each.items() if "k_proj.bias" not in k} for each in moments), 0.02)


@pytest.mark.parametrize("name", ["experts", "one-has-nothing"])
def test_muon_moves_sharded_matrices_as_it_moves_whole_ones(trained, name):
    alone, together, run = trained(name, 3)
    folder = ModelFolder(run["model"])
    start = {f"masters.{name}.weight": folder.value(f"{name}.weight") for name in folder.config.projections}
    ours, theirs = ({key: state(out, 1)[key] for key in start} for out in (together, alone))
    # Orthogonalizing magnifies rounding in the directions that the gradient lacks, and more so in bf16.
    # If one of the three ranks got the wrong rows, the error would be above 0.8.
    in_bf16 = select_kernels().gradients.dtype is torch.bfloat16
    assert_close(ours, theirs, 0.7 if in_bf16 else 0.25, start)


@each_case
def test_mismatch_stays_zero_after_an_update_and_a_resume(trained, name, ranks):
    gaps = [row["mismatch/max_abs"] for row in metrics(trained(name, ranks)[1]) if row["step"]]
    if name in ("baseline", "centered"):
        assert min(gaps) > 0
    else:
        assert gaps == ([None, None] if name == "none-has-anything" else [0, 0])


def test_each_rank_writes_only_its_share(trained):
    _, together, _ = trained("dense", 3)
    held = [sum(t.nbytes for t in load_file(path).values()) for path in together.glob("checkpoints/*1/*.safetensors")]
    whole = sum(tensor.nbytes for tensor in state(together, 1).values())
    assert held == pytest.approx([whole / 3] * 3, rel=0.02)


@pytest.mark.parametrize("ranks", [3, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["dense", "experts"])
def test_one_process_resumes_what_several_wrote(trained, tmp_path, caplog, name, ranks):
    _, together, run = trained(name, ranks)
    out = shutil.copytree(together, tmp_path / "run")
    shutil.rmtree(out / "checkpoints/step-000002")
    qarl.train(**run | {"steps": 2}, out=out)
    assert "the number of ranks has changed" in caplog.text
    assert responses(out, 2) == responses(together, 2)
    assert_same_second_step(out, together)


@pytest.mark.slow
def test_two_ranks_resume_what_one_process_wrote(tiny_model, tmp_path):
    runs = {name: USUAL | {"model": tiny_model(f, **size)} | own for name, (f, size, own) in CASES.items()}
    for name, run in runs.items():
        shutil.copytree(qarl.train(**run, out=tmp_path / name).path, tmp_path / f"{name}-2")
        qarl.train(**run | {"steps": 2}, out=tmp_path / name)
    train_on(2, [run | {"steps": 2, "out": tmp_path / f"{name}-2"} for name, run in runs.items()])
    for name in runs:
        assert responses(tmp_path / f"{name}-2") == responses(tmp_path / name)
        assert_same_second_step(tmp_path / f"{name}-2", tmp_path / name)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two NVIDIA GPUs")
def test_two_gpus_train_over_nccl_with_no_mismatch(trained):
    for name in CASES:
        alone, together, _ = trained(name, 2)
        assert responses(together, 1) == responses(alone, 1)
        assert [row["mismatch/max_abs"] for row in metrics(together) if row["step"]] == [0, 0]


def one_of(size):
    return [type("Rank", (Ranks,), {"rank": rank, "size": size})() for rank in range(size)]


@given(st.integers(1, 40), st.integers(1, 9))
def test_rows_are_dealt_as_torch_chunks_them(count, size):
    chunks = [chunk.tolist() for chunk in torch.arange(count).chunk(size)]
    assert [list(range(count))[rank.rows(count)] for rank in one_of(size)] == chunks + [[]] * (size - len(chunks))


@given(st.lists(st.tuples(st.sampled_from([1, 200]), st.integers(1, 50)), max_size=30), st.integers(1, 9))
def test_each_response_is_learned_by_one_rank_and_the_loads_are_even(lengths, size):
    """A rank's load counts a prompt once for each run of responses to it."""
    rollouts = [Rollout([0] * prompt, [0] * length, None, "", True) for prompt, length in lengths]

    def load(indices):
        prompts = [prompt for prompt, _ in groupby(lengths[index][0] for index in indices)]
        return sum(prompts) + sum(lengths[index][1] for index in indices)

    shares = [own_share(rollouts, rank) for rank in one_of(size)]
    assert [index for share in shares for index in share] == list(range(len(lengths)))
    # A rank may repeat a prompt of the rank before it, and runs on to the end of its last response.
    slack = 2 * max(map(sum, lengths), default=0)
    assert all(load(share) <= load(range(len(lengths))) / size + slack for share in shares)


def test_long_prompts_count_in_a_ranks_share():
    long_prompts = [Rollout([index] * 99, [0], None, "", True) for index in range(2)]
    short_prompt = [Rollout([0], [0] * 20, None, "", True)] * 10
    assert own_share(long_prompts + short_prompt, one_of(2)[0]) == [0, 1]


@pytest.mark.slow
def test_ranks_fine_tune_a_quantized_checkpoint_as_one_process_does(tiny_model, tmp_path):
    export(str(tiny_model("qwen3_moe")), tmp_path / "start", "compressed-tensors", {"scheme": "w4a16"})
    usual = {"model": tmp_path / "start", "objective": "sft", "data": PROBLEMS, "eval_data": HELD_OUT, "lr": 1e-3}
    runs = [usual | {"lora_rank": rank, "out": tmp_path / f"rank-{rank}"} for rank in (0, 2)]
    train_on(2, [run | {"steps": steps} for run in runs for steps in (1, 2)])
    for run in runs:
        alone = qarl.train(**run | {"steps": 2, "out": f"{run['out']}-alone"}).metrics
        together = metrics(run["out"])
        assert together[0]["eval/held-out/loss"] == alone[0]["eval/held-out/loss"]
        assert together[1]["loss"] == pytest.approx(alone[1]["loss"], rel=1e-6)
        for key in ("grad_norm", "weights/flipped", "eval/held-out/loss"):
            assert together[2][key] == pytest.approx(alone[2][key], rel=0.05)
