"""The small model: a Llama with a token for each of the task's words, warmed up by supervised fine-tuning."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from filelock import FileLock
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import qarl
from experiments.gap import task
from experiments.jobs import WORK

SHAPE = {"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
_END, _UNKNOWN = "<end>", "<unknown>"
_TEMPLATE = "{% for m in messages %}{{ m.content }} {{ '=' if m.role == 'user' else eos_token }} {% endfor %}"


@dataclass(frozen=True)
class Stage:
    lr: float
    excess_loss: float
    """Where the stage ends: a response's loss in nats, beyond what its random fillers cost."""


FIRST_STAGE = Stage(lr=3e-3, excess_loss=3.0)
SECOND_STAGE = Stage(lr=5e-4, excess_loss=1.4)


def warm_model(fillers: int, seed: int) -> Path:
    """The model that RL starts from. It learns the sums first, which fillers would slow down, and then the fillers."""
    folder = WORK / "gap" / "models" / f"seed{seed}-fillers{fillers}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            _warm_up(fillers, seed, folder)
    return folder


def _warm_up(fillers: int, seed: int, folder: Path) -> None:
    """The sums are learned suddenly, after a time that varies. So a stage ends at a loss, not at a step."""
    scratch = folder.with_suffix(".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    start = warm_model(0, seed) if fillers else _random_model(scratch / "random")
    stage = SECOND_STAGE if fillers else FIRST_STAGE
    least_loss = fillers * math.log(len(task.FILLER_WORDS))
    excess_losses = []

    def is_warm(metrics: dict[str, Any]) -> bool:
        excess_losses.append(metrics["loss"] * task.response_length(fillers) - least_loss)
        return fmean(excess_losses[-10:]) < stage.excess_loss

    run = qarl.train(
        model=start,
        data=task.demonstrations(fillers),
        objective="sft",
        scheme="bf16",
        lr=stage.lr,
        steps=3000,
        prompts_per_step=32,
        warmup_steps=20,
        seed=seed,
        callback=is_warm,
        save_every=0,
        out=scratch / "run",
    )
    (run.path / "model").rename(folder)
    shutil.rmtree(scratch)


def _random_model(folder: Path) -> Path:
    words = [*"0123456789=", *task.FILLER_WORDS, _END, _UNKNOWN]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, _UNKNOWN))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, unk_token=_UNKNOWN)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)

    config = LlamaConfig(
        **SHAPE,
        vocab_size=len(words),
        max_position_embeddings=256,
        bos_token_id=None,
        eos_token_id=words.index(_END),
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder
