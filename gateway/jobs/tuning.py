"""Fine-tunes a generative tier into a folder, and says how to put it to work."""

import re
import shlex
from pathlib import Path

from msgspec import Struct

from tierwise.distill.lora import ADAPTER, MERGED, MODELFILE, LoraResult, LoraSettings, train_lora
from tierwise.distill.training_sets import chat_rows
from tierwise.gateway.examples import ExamplesByTask
from tierwise.gateway.jobs.exporting import (
    CHAT,
    lessons_to_export,
    require_writable,
    write_training_sets,
)
from tierwise.policies.progress import Progress


class Tuning(Struct, kw_only=True):
    base: str
    folder: str
    name: str  # for the served model and its tier
    training: LoraResult
    ollama_command: list[str]
    vllm_command: list[str]


def tune(
    examples: ExamplesByTask,
    base: str,
    folder: Path,
    settings: LoraSettings,
    limit: int,
    redact: bool,
    progress: Progress,
) -> Tuning:
    rows = chat_rows(lessons_to_export(examples, limit), redacted=redact)
    require_writable(folder)  # now, and not after hours of training
    result = train_lora(base, rows, folder, settings, progress)
    write_training_sets(folder, {CHAT: rows})
    name = "-".join(re.findall(r"[a-z0-9]+", folder.resolve().name.lower()))[:60] or "tuned"
    return Tuning(
        base=base,
        folder=str(folder),
        name=name,
        training=result,
        ollama_command=["ollama", "create", name, "-f", str(folder / MODELFILE), "-q", "q8_0"],
        vllm_command=["vllm", "serve", str(folder / MERGED), "--served-model-name", name],
    )


def describe_tuning(tuning: Tuning) -> str:
    result, folder = tuning.training, Path(tuning.folder)
    notes = []
    if result.too_long:
        notes.append(f"{result.too_long:,} rows were longer than --max-tokens, and were left out.")
    if not result.has_ollama_template:
        notes.append(
            "The Modelfile has no TEMPLATE for this model's prompts. For Ollama, add the one that "
            "`ollama show --template` prints for the base model."
        )
    return "\n".join(
        [
            f"Trained {tuning.base} on {result.rows:,} rows in {result.steps:,} steps "
            f"({result.device}); the mean loss was {result.loss:.2f}.",
            f"The model is in {folder / MERGED}, and the adapter alone in {folder / ADAPTER}.",
            *notes,
            "",
            "1. Serve it, with either of:",
            f"     {shlex.join(tuning.ollama_command)}",
            f"     {shlex.join(tuning.vllm_command)}",
            f'2. In the config, set the cheap tier\'s `model` to "{tuning.name}", or add a tier.',
            "3. Replay the stored audits on it, refit and recertify:",
            "     tierwise distill",
        ]
    )
