"""Fine-tunes a Hugging Face model with LoRA. Needs the `lora` extra, which brings PyTorch."""

import json
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec import Struct

from tierwise.distill.modelfile import go_template, modelfile
from tierwise.distill.training_sets import TrainingRow
from tierwise.policies.errors import InputError
from tierwise.policies.progress import Progress
from tierwise.policies.request import Json

MERGED, ADAPTER, MODELFILE = "model", "adapter", "Modelfile"

_BATCH_ROWS = 8
_BATCH_TOKENS = 4096  # longer rows are taken a few at a time, and their gradients summed


class LoraSettings(Struct, kw_only=True, frozen=True):
    epochs: float = 2.0
    learning_rate: float = 3e-4
    rank: int = 16
    max_tokens: int = 2048


class LoraResult(Struct, kw_only=True):
    rows: int
    too_long: int  # left out, since cutting a row would cut off its answer
    steps: int
    loss: float  # the mean over all steps
    device: str
    has_ollama_template: bool


def require_lora() -> None:
    if missing := [name for name in ("torch", "peft", "trl") if not find_spec(name)]:
        raise InputError(
            f"LoRA needs {', '.join(missing)}. Install the extra: in Tierwise's folder, run "
            '`pip install ".[lora]"`.'
        )


def train_lora(
    base: str,
    rows: Sequence[TrainingRow],
    folder: Path,
    settings: LoraSettings,
    progress: Progress,
) -> LoraResult:
    """Train on the rows' final answers alone. Writes the adapter, and the model merged with it."""
    # TRL reports each run to Hugging Face unless this is set before the import.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    progress("loading the model", 0.0)
    import torch
    import transformers
    from datasets import Dataset, disable_progress_bars
    from peft import LoraConfig
    from transformers import PrinterCallback, TrainerCallback, set_seed
    from trl import SFTConfig, SFTTrainer

    class Reporter(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            progress("fine-tuning", state.global_step / state.max_steps)

    disable_progress_bars()
    transformers.logging.disable_progress_bar()
    on_gpu = torch.cuda.is_available()
    has_bf16 = torch.cuda.is_bf16_supported() if on_gpu else torch.cpu._is_avx512_bf16_supported()
    model, tokenizer = _load(base, torch.bfloat16 if has_bf16 else torch.float32)
    encoded = [_encode(tokenizer, row.fields) for row in rows]
    usable = [row for row in encoded if len(row["input_ids"]) <= settings.max_tokens]
    if not usable:
        raise InputError(f"Every row is longer than {settings.max_tokens} tokens. Raise the limit.")
    longest = max(len(row["input_ids"]) for row in usable)
    together = next(size for size in (8, 4, 2, 1) if size * longest <= _BATCH_TOKENS or size == 1)
    set_seed(0)
    with TemporaryDirectory() as scratch:
        trainer = SFTTrainer(
            model=model,
            processing_class=tokenizer,
            train_dataset=Dataset.from_list(usable),
            peft_config=LoraConfig(
                r=settings.rank,
                lora_alpha=2 * settings.rank,
                target_modules="all-linear",
                task_type="CAUSAL_LM",
            ),
            callbacks=[Reporter()],
            args=SFTConfig(
                output_dir=scratch,
                num_train_epochs=settings.epochs,
                learning_rate=settings.learning_rate,
                per_device_train_batch_size=together,
                gradient_accumulation_steps=_BATCH_ROWS // together,
                max_length=settings.max_tokens,
                completion_only_loss=True,
                bf16=has_bf16,
                use_cpu=not (on_gpu or torch.backends.mps.is_available()),
                pad_to_multiple_of=8,
                activation_checkpointing=on_gpu,
                dataloader_pin_memory=on_gpu,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            ),
        )
        trainer.remove_callback(PrinterCallback)
        outcome = trainer.train()
    progress("saving", 1.0)
    trainer.model.save_pretrained(folder / ADAPTER, save_embedding_layers=False)
    trainer.model.merge_and_unload().save_pretrained(folder / MERGED)
    _restore_settings(base, folder / MERGED / "config.json")
    tokenizer.save_pretrained(folder / MERGED, save_jinja_files=False)
    # A derived template knows nothing of tools.
    template = None if any("tools" in row.fields for row in rows) else _go_template(tokenizer)
    (folder / MODELFILE).write_text(modelfile(MERGED, template, tokenizer.eos_token), "utf-8")
    return LoraResult(
        rows=len(usable),
        too_long=len(encoded) - len(usable),
        steps=outcome.global_step,
        loss=outcome.training_loss,
        device=trainer.args.device.type,
        has_ollama_template=template is not None,
    )


def _restore_settings(base: str, path: Path) -> None:
    """Transformers 5 saves `rope_theta` under a new key, and Ollama silently assumes a default."""
    from transformers import PretrainedConfig

    original, _ = PretrainedConfig.get_config_dict(base)
    settings = original | json.loads(path.read_bytes()) | {"use_cache": True}
    if theta := (settings.get("rope_parameters") or {}).get("rope_theta"):
        settings["rope_theta"] = theta
    path.write_text(json.dumps(settings, indent=2), "utf-8")


def _go_template(tokenizer: Any) -> str | None:
    added = tokenizer.decode(tokenizer("")["input_ids"])  # Ollama's tokenizer adds this too

    def render(messages: list[Json]) -> str:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return str(text).removeprefix(added)

    return go_template(render)


def _load(base: str, dtype: Any) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(base, trust_remote_code=False)
        if not tokenizer.chat_template:
            raise InputError(f'"{base}" has no chat template. Use its Instruct or Chat variant.')
        model = AutoModelForCausalLM.from_pretrained(
            base, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f'"{base}" cannot be loaded: {reason} Give a Hugging Face model id, or a folder, '
            "with safetensors weights."
        ) from error
    return model, tokenizer


def _encode(tokenizer: Any, fields: Json) -> Json:
    """Earlier assistant turns may be any tier's, so only the last one counts in the loss."""
    from jinja2 import TemplateError

    messages, options = fields["messages"], {"tools": fields.get("tools"), "return_dict": False}
    try:
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)
        whole = tokenizer.apply_chat_template(messages, **options)
    except TemplateError as error:
        raise InputError(f"The model's chat template refuses a row: {error}") from error
    shared = next((i for i, (a, b) in enumerate(zip(prompt, whole)) if a != b), len(prompt))  # noqa: B905
    answer = tokenizer.decode(whole[shared:])
    calls = messages[-1].get("tool_calls", ())
    if any(call[call["type"]]["name"] not in answer for call in calls):
        raise InputError(
            "The model's chat template leaves out tool calls, so it would learn to say nothing. "
            "Use a model that can call tools."
        )
    return {"input_ids": whole, "completion_mask": [0] * shared + [1] * (len(whole) - shared)}
