"""The cache, a run's own copy, and exports."""

import json
import shutil

import pytest
import tiny
import torch
import transformers
from calibrate.outliers import PROMPT, RESPONSE, logprobs, same_policy
from safetensors.torch import load_file
from training.runs import outcome, train

import qarl
from qarl.cli import main
from qarl.model.folder import ModelFolder
from qarl.sample import calibration


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QARL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def move_to_another_machine(monkeypatch, tmp_path):
    """Its cache is empty, and a calibration made there would differ."""
    monkeypatch.setenv("QARL_CACHE", str(tmp_path / "other-cache"))
    monkeypatch.setattr(calibration, "calibrate", lambda *_: pytest.fail("calibrated again"))


def export(model, out, *flags):
    assert main(["export", str(model), "--out", str(out), *flags]) == 0
    return out


def test_a_cache_entry_is_used_unless_it_is_damaged_or_foreign(outlier_model, cache, monkeypatch):
    qarl.load(outlier_model("qwen3"), calibration="auto")
    [other] = cache.rglob("*.safetensors")
    first = qarl.load(outlier_model(), calibration="auto")
    [entry] = set(cache.rglob("*.safetensors")) - {other}
    sound = entry.read_bytes()
    for content in (b"", sound[:-10], sound[:-1] + bytes([sound[-1] ^ 1]), other.read_bytes()):
        entry.write_bytes(content)
        assert same_policy(qarl.load(outlier_model(), calibration="auto"), first)
    monkeypatch.setattr(calibration, "calibrate", lambda *_: pytest.fail("calibrated again"))
    assert same_policy(qarl.load(outlier_model(), calibration="auto"), first)


def test_other_weights_in_the_same_folder_get_another_entry(outlier_model, tiny_model, cache, tmp_path):
    for source in (outlier_model(), tiny_model("qwen2")):
        qarl.load(shutil.copytree(source, tmp_path / "model", dirs_exist_ok=True), calibration="auto")
    assert len(list(cache.rglob("*.safetensors"))) == 2


def test_a_cache_that_cannot_be_written_is_only_warned_of(outlier_model, cache, caplog):
    cache.write_text("a file")
    qarl.load(outlier_model(), calibration="auto")
    assert "QARL_CACHE" in caplog.text


@pytest.mark.parametrize("settings", [{"scheme": "w8a8"}, {"scheme": "w4a8", "lora_rank": 2}])
def test_a_run_keeps_its_codes_on_another_machine(outlier_model, tmp_path, monkeypatch, settings):
    model, run = outlier_model(), tmp_path / "run"
    train(model, tmp_path / "unbroken", calibration="auto", **settings)
    train(model, run, calibration="auto", steps=1, **settings)
    move_to_another_machine(monkeypatch, tmp_path)
    train(model, run, **settings)
    assert outcome(run) == outcome(tmp_path / "unbroken")

    policy, learner = qarl.load(run), qarl.Learner(run)
    assert same_policy(learner.policy, policy)
    assert same_policy(qarl.load(run / "model", settings["scheme"], calibration="auto"), policy)
    saved = learner.save(tmp_path / "saved")
    assert same_policy(qarl.load(saved), policy)
    assert same_policy(qarl.Learner(saved).policy, policy)

    # The library's arithmetic is not ours, so compare what it loads.
    final = export(run, tmp_path / "final", "--format", "compressed-tensors")
    last = export(run, tmp_path / "last", "--format", "compressed-tensors", "--checkpoint", "last")
    assert (final / "model.safetensors").read_bytes() == (last / "model.safetensors").read_bytes()
    exported, weights = load_file(final / "model.safetensors"), learner.state.sampler_model().weights
    for name, weight in weights.small_weights.items():
        assert torch.equal(exported[name].float(), weight)
    for linear in weights.linears.values():
        codes = weights.kernels.unpack(linear.weight).unscaled().cpu()
        for name, outputs in linear.outputs.items():
            assert torch.equal(exported[f"{name}.weight"].float(), codes[outputs])
    with torch.no_grad():
        theirs = tiny.transformers_logprobs(transformers.AutoModelForCausalLM.from_pretrained(final), PROMPT, RESPONSE)
    assert (theirs - logprobs(policy)).abs().mean() < 0.08


def test_a_damaged_copy_is_refused_by_name_but_not_needed_for_another_scheme(outlier_model, tmp_path):
    run = train(outlier_model(), tmp_path / "run", calibration="auto", steps=1).path
    copy = run / "calibration.tensors"
    sound = copy.read_bytes()
    for damage in (lambda: copy.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1])), copy.unlink):
        damage()
        for use in (qarl.load, qarl.Learner, lambda run: train(outlier_model(), run)):
            with pytest.raises(qarl.QarlError, match=r"calibration\.tensors is missing or damaged"):
                use(run)
    assert same_policy(qarl.load(run, "w4a16"), qarl.load(run / "model", "w4a16", calibration="auto"))


def test_an_hf_export_keeps_what_a_short_run_learned_or_says_that_it_does_not(tiny_model, tmp_path, capsys):
    def share_kept(choice):
        run = train(tiny_model(), tmp_path / choice, calibration=choice, steps=1, lr=1e-5).path
        folders = [ModelFolder(path) for path in (tiny_model(), run, export(run, tmp_path / f"{choice}-hf"))]
        start, trained, exported = (
            torch.cat([folder.value(name).float().flatten() for name in folder.config.shapes]) for folder in folders
        )
        return (exported - start) @ (trained - start) / (trained - start).square().sum()

    assert 0.9 < share_kept("auto") < 1.1
    assert "rounded away" not in capsys.readouterr().err
    assert share_kept("none") < 0.2
    assert "rounded away" in capsys.readouterr().err


def test_mismatch_shows_each_scheme_with_and_without_calibration(outlier_model, capsys):
    def measured(choice):
        flags = ["--scheme", "w8a8", "--max-problems", "2", "--max-new-tokens", "16", "--calibration", choice]
        assert main(["mismatch", str(outlier_model()), *flags, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["schemes"]["w8a8"]

    calibrated, plain = measured("auto"), measured("none")
    assert calibrated["kl_from_bf16"] < calibrated["kl_without_calibration"] == plain["kl_from_bf16"]
    assert calibrated["aligned_learner"] == {"max_abs": 0, "kl": 0}


def test_a_run_in_which_nothing_flips_is_warned(tiny_model, tmp_path, caplog):
    settings = {"steps": 5, "lora_rank": 2, "lr": 1e-12, "samples_per_prompt": 8, "max_new_tokens": 2}
    train(tiny_model(), tmp_path, calibration="none", **settings)
    assert "no update has changed any weight" in caplog.text
