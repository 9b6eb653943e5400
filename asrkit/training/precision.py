"""Mixed precision whose loss scaling, in fp16, neither waits for the GPU nor precedes clipping."""

from collections.abc import Callable
from typing import Any

from pytorch_lightning import LightningModule
from pytorch_lightning.plugins import MixedPrecision
from torch.optim import Optimizer

from asrkit.training.lightning_compat import clip_and_call_hooks


class ScaledOnDevice(MixedPrecision):
    """Lightning's reads an overflow on the host. A fused optimiser learns of it on the device."""

    def optimizer_step(  # type: ignore[override]
        self,
        optimizer: Optimizer,
        model: LightningModule,
        closure: Callable[[], Any],
        **kwargs: Any,
    ) -> Any:
        if self.scaler is None or not optimizer.defaults.get("fused"):
            return super().optimizer_step(optimizer, model, closure, **kwargs)
        result = closure()
        self.scaler.unscale_(optimizer)
        clip_and_call_hooks(self, model, optimizer)  # in which the module sets `found_inf`
        optimizer.step(**kwargs)
        self.scaler.update()
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:  # or `auto` chose bf16, with no scale, on the GPU on which the run began
            super().load_state_dict(state_dict)
