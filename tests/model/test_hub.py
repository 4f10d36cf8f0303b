"""Models on the hub, which a stand-in for its client serves from tiny folders."""

import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects

from qarl.errors import QarlError
from qarl.model.folder import ModelFolder

OLD, NEW = "a" * 40, "b" * 40
NORM = "model.norm.weight"


@pytest.fixture
def refs(tiny_model, tmp_path, monkeypatch):
    """The branches and tags of org/model, which has two commits."""
    commits = {OLD: tiny_model("qwen2"), NEW: tiny_model("qwen3")}
    refs = {"main": NEW, "v1.0": OLD, "refs/pr/3": OLD}

    def snapshot_download(name, revision, allow_patterns):
        assert name == "org/model"
        commit = refs.get(revision or "main", revision)
        snapshot = tmp_path / "snapshots" / commit
        snapshot.mkdir(parents=True, exist_ok=True)
        names = [path.name for path in commits[commit].iterdir()]
        for file in filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(commits[commit] / file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return refs


@pytest.mark.parametrize(("suffix", "commit"), [("", NEW), ("@v1.0", OLD), ("@refs/pr/3", OLD), (f"@{OLD}", OLD)])
def test_a_revision_gives_its_commits_files_even_if_the_branch_moves(refs, tiny_model, suffix, commit):
    folder = ModelFolder(f"org/model{suffix}")
    for ref in refs:
        refs[ref] = OLD if commit == NEW else NEW
    expected = ModelFolder(tiny_model("qwen3" if commit == NEW else "qwen2"))
    assert (folder.commit, folder.config) == (commit, expected.config)
    assert torch.equal(folder.value(NORM), expected.value(NORM))


def test_a_local_folder_has_no_commit_whatever_its_name(tiny_model, tmp_path):
    assert ModelFolder(shutil.copytree(tiny_model(), tmp_path / "model@v1")).commit is None


@pytest.mark.parametrize("revision", ["", "../x", "a b", "a@b", "x" * 999])
def test_what_cannot_be_a_revision_is_refused(refs, revision):
    with pytest.raises(QarlError, match="a branch, a tag or a commit"):
        ModelFolder(f"org/model@{revision}")


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (errors.GatedRepoError, r"gated.*huggingface\.co/org/model,.*hf auth login.*HF_TOKEN"),
        (errors.RepositoryNotFoundError, "Check the name.*private.*hf auth login"),
        (errors.RevisionNotFoundError, "has no revision"),
    ],
)
def test_each_refusal_of_the_hub_has_its_remedy_for_the_config_and_for_the_weights(refs, monkeypatch, error, advice):
    def refuse(*_, **__):
        raise error.__new__(error)  # Its constructor wants a response of the client's HTTP library.

    opened = ModelFolder("org/model@v1.0")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(QarlError, match=advice):
        ModelFolder("org/model@v1.0")
    with pytest.raises(QarlError, match=advice):
        opened.value(NORM)
