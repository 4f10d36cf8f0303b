"""The model that a run began with: how it is recorded, and how it is found again."""

from qarl.errors import QarlError
from qarl.model.files import local_path
from qarl.model.folder import ModelFolder
from qarl.run.identity import Identity, digest

# Keys of `Identity.fingerprints`.
WEIGHTS = "model's weights"
COMMIT = "model's commit"
CALIBRATION_CHECKSUM = "calibration"


def weights_fingerprint(model: ModelFolder) -> str:
    return digest(model.value(name).float().numpy() for name in model.config.shapes)


def open_model(model: str, commit: str | None) -> ModelFolder:
    """A hub model is opened at `commit`, if there is one, so that a later upload changes nothing."""
    if commit and not local_path(model):
        name = model.partition("@")[0]
        return ModelFolder(f"{name}@{commit}")
    return ModelFolder(model)


def describe_origin(model: ModelFolder, with_weights: bool) -> tuple[str, dict[str, str]]:
    """The `model` setting and the fingerprints with which `first_model` finds it."""
    fingerprints = {}
    if model.commit:
        fingerprints[COMMIT] = model.commit
    if with_weights:
        fingerprints[WEIGHTS] = weights_fingerprint(model)
    return model.name if model.commit else str(model.path.resolve()), fingerprints


def first_model(identity: Identity, same_weights: bool) -> ModelFolder:
    """With `same_weights`, a model whose weights have changed since is refused."""
    model = identity.settings["model"]
    try:
        folder = open_model(model, identity.fingerprints.get(COMMIT))
    except QarlError as error:
        raise QarlError(f"this checkpoint needs the --model that its run began with: {error}") from None
    recorded = identity.fingerprints.get(WEIGHTS)
    if same_weights and recorded and weights_fingerprint(folder) != recorded:
        raise QarlError(
            f"the weights of --model {model} changed after the run began, and its checkpoints fit only the earlier "
            "ones. Put that model back."
        )
    return folder
