"""The engine that runs the stages in PyTorch, on any device."""

from typing import Any

import numpy as np
import torch
from torch import nn

from fairseq_ext.nat.engines.stages import Stages
from fairseq_ext.runtime.search.engine import OPAQUE, OUTPUTS, Engine, Sharing
from fairseq_ext.runtime.search.guidance import Guide


class EagerEngine(Engine):
    """A teacher follows the device and precision of its `leader`, the student, which may move."""

    sharing = Sharing.ANY

    def __init__(self, stages: Stages, leader: nn.Module | None = None) -> None:
        self._stages = stages
        self._leader = leader
        self.traits = stages.traits

    @property
    def on_cpu(self) -> bool:
        return next(self._stages.model.parameters()).is_cpu

    @property
    def guide(self) -> Guide | None:
        return self._stages.guide

    def run(self, stage: str, **inputs: Any) -> list[Any]:
        model = self._stages.model
        own = next(model.parameters())
        place = next((self._leader or model).parameters())
        if (own.device, own.dtype) != (place.device, place.dtype):
            model.to(place)
        if model.training:
            model.eval()
        with torch.inference_mode(), torch.autocast(place.device.type, enabled=False):
            for name, value in inputs.items():
                if isinstance(value, np.ndarray):
                    inputs[name] = torch.from_numpy(value).to(place.device)
            results = zip(OUTPUTS[stage], getattr(self._stages, stage)(**inputs), strict=True)
            return [x if name in OPAQUE else x.cpu().numpy() for name, x in results]
