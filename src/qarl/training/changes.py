"""What can differ between two commands of one run, or between its hosts, while its settings and data are the same."""

import logging
from pathlib import Path

from qarl.distributed.ranks import Ranks
from qarl.errors import QarlError
from qarl.kernels.select import select_kernels
from qarl.model.folder import ModelFolder
from qarl.run.folder import RunFolder
from qarl.run.identity import digest, weights_fingerprint
from qarl.training.settings import TrainSettings
from qarl.training.trainer import Trainer
from qarl.user_code import function_file

logger = logging.getLogger(__name__)


def check_changes(run: RunFolder, trainer: Trainer) -> None:
    """Refuse another model under the same name. Changes that rescue a run, such as a mended reward, get a warning."""
    settings, folder, problems = trainer.settings, trainer.folder, trainer.collector.problems
    needed = {"tokenizer or chat template": digest(repr(ids).encode() for _, ids in problems)}
    trainer.ranks.require_same(needed)
    # Otherwise the checkpoint replaces every weight.
    if settings.lora_rank or settings.kl_coef:
        needed["weights"] = weights_fingerprint(folder)
    for name, fingerprint in needed.items():
        if run.has_changed(f"model's {name}", fingerprint):
            raise QarlError(
                f"the {name} of --model {settings.model} changed after the run in {run.path} began. "
                "Put the earlier model back to resume the run, or use a new --out to start another."
            )
    files = dict.fromkeys(filter(None, map(function_file, settings.reward)))
    tolerated = {f"reward file {file}": digest([Path(file).read_bytes()]) for file in files}
    tolerated["--micro-batch-tokens"] = str(settings.micro_batch_tokens)
    tolerated["--device"] = trainer.sampled.kernels.device.type
    tolerated["the number of ranks"] = str(trainer.ranks.size)
    for name, fingerprint in tolerated.items():
        if run.has_changed(name, fingerprint):
            logger.warning("%s has changed. The run goes on, but may no longer equal an unbroken one.", name)


def check_hosts(settings: TrainSettings, folder: ModelFolder, ranks: Ranks) -> None:
    """Each host finds the model, and a device, by itself. One matrix is enough to tell two revisions apart."""
    if ranks.size > 1:
        matrix = folder.value(f"{next(iter(folder.config.projections))}.weight")
        model = (folder.raw_config, digest([matrix.float().numpy()]))
        ranks.require_same({"kind of device": select_kernels(settings.device).device.type, "copy of the model": model})
