"""From any causal language model of Hugging Face to a chat folder, and back."""

import logging
from pathlib import Path
from typing import Any

import torch

from fairseq_ext.chat_logs.conversations import read_conversations
from fairseq_ext.checkpoints.untrained import training_config, write_start
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import explain_write_errors, new_folder
from fairseq_ext.hf.adapter_base import base_name, write_base_digest
from fairseq_ext.hf.causal.chat_folder import ChatFolder, write_chat_folder
from fairseq_ext.hf.causal.model import ARCHITECTURE, load_checkpoint, untrained_state
from fairseq_ext.hf.causal.template import Template
from fairseq_ext.hf.model_files import copy_side_files, copy_tokenizer, set_precision
from fairseq_ext.hf.pretrained import check_causal, load_model, load_tokenizer, save_model
from fairseq_ext.hf.weights import stored_precision, write_weights

logger = logging.getLogger(__name__)


def import_model(
    name: str, files: dict[str, Path], out: Path, template_kwargs: dict[str, Any]
) -> None:
    """Write the model, `model.pt` and each split of `files` to a new folder."""
    with new_folder(out) as draft:
        splits = {split: read_conversations(path, template_kwargs) for split, path in files.items()}
        network = load_model(name, dtype="auto")
        check_causal(network, name)
        template = Template.from_network(network, load_tokenizer(name))
        template.check_variables(template_kwargs)
        for split, conversations in splits.items():
            # Encoding each one also refuses any that the model could not be trained on.
            answers = sum(1 for one in conversations if template.encode(one).answer)
            logger.info("%s: %d prompts, %d with an answer", split, len(conversations), answers)
        if not template.tokenizer.chat_template:
            logger.info("%s has no chat template, so it continues each prompt as it stands", name)
        cfg = training_config(out, ["--task", "chat", "--arch", ARCHITECTURE])
        with explain_write_errors(out):
            write_chat_folder(draft, name, network, splits, template_kwargs)
            write_start(draft / "model.pt", cfg, untrained_state(ChatFolder(draft)))
    logger.info("wrote %s", out / "model.pt")


def export_model(folder: ChatFolder, path: Path, out: Path, dtype: torch.dtype | None) -> None:
    """Write the imported model's folder again, with the checkpoint's weights merged in."""
    frozen_dtype = stored_precision(folder.model_path)
    with new_folder(out) as draft:
        network = load_checkpoint(path, folder, frozen_dtype).merge_adapters()
        with explain_write_errors(out):
            copy_side_files(folder.model_path, draft)
            write_weights(network, folder.model_path, draft, dtype)
            set_precision(draft, dtype)
    logger.info("wrote %s", out)


def export_adapter(folder: ChatFolder, path: Path, out: Path) -> None:
    """Write a checkpoint's LoRA adapter as peft loads it, with the model's tokenizer."""
    frozen_dtype = stored_precision(folder.model_path)
    with new_folder(out) as draft:
        peft_model = load_checkpoint(path, folder, frozen_dtype).peft_model
        if peft_model is None:
            raise InputError(f"{path} was trained without --lora-rank, so it has no adapter")
        base = base_name(folder.origin, folder.model_path)
        peft_model.active_peft_config.base_model_name_or_path = base
        peft_model.config.name_or_path = base  # The model card takes it from here and the next.
        peft_model.get_base_model().name_or_path = base
        with explain_write_errors(out):
            save_model(peft_model, draft, save_embedding_layers=False)
            write_base_digest(draft, folder.digest.hex())
            copy_tokenizer(folder.model_path, draft)
    logger.info("wrote %s", out)
