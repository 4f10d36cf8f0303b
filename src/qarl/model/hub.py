"""Fetching a model from the Hugging Face hub, as NAME or NAME@REVISION."""

import re
from contextlib import nullcontext
from pathlib import Path

from qarl.errors import QarlError

# All that is needed before the weights: the config, the tokenizer and the list of shards.
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_NAME = re.compile(r"\w[\w.-]{,95}(/\w[\w.-]{,95})?")
_REVISION = re.compile(r"\w[\w.+-]{,95}(/\w[\w.+-]{,95}){,5}")
_HOW_TO_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def split_revision(model: str) -> tuple[str, str | None]:
    """The name, and the branch, tag or commit if one is given."""
    name, at, revision = model.partition("@")
    return name, revision if at else None


def download(model: str, files: list[str] | None = None) -> Path:
    """Fetch these files, or else the small ones. The folder that holds them is named for their commit."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    name, revision = split_revision(model)
    # If its first part is a folder here, it is a mistyped path.
    if not _NAME.fullmatch(name) or Path(name.partition("/")[0]).is_dir():
        raise QarlError(f"there is no model folder {model:.300}. Check the path, or give a hub name such as org/model.")
    if revision is not None and not _REVISION.fullmatch(revision):
        raise QarlError(f"{model:.300} names no revision. After the @, give a branch, a tag or a commit.")
    try:
        with nullcontext() if files else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=files or _SMALL_FILES))
    except errors.GatedRepoError:
        raise QarlError(
            f"{name} is a gated model. Ask for access at https://huggingface.co/{name}, and then {_HOW_TO_LOG_IN}."
        ) from None
    except errors.RevisionNotFoundError:
        raise QarlError(f"{name} has no revision {revision or 'main'}. Give a branch, a tag or a commit.") from None
    except errors.RepositoryNotFoundError:
        raise QarlError(
            f"{name} is no folder, and the hub shows no such model. Check the name. If it is private, {_HOW_TO_LOG_IN}."
        ) from None
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        first_line = str(error).strip().partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line:.120}"
        raise QarlError(f"{model} is no folder, and the hub did not give it ({cause}). Check the name.") from None
