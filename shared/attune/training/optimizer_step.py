"""One optimizer step on one batch, split into as many micro-batches as memory requires."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from attune.errors import ArgumentError, DeviceOutOfMemoryError
from attune.models.encoder import Encoder
from attune.training import distributed
from attune.training.dataset import Batch
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule

LossFunction = Callable[[Batch], Tensor]


class _LossModule(nn.Module):
    """Exposes a loss function as a forward pass, which DistributedDataParallel requires."""

    def __init__(self, module: nn.Module, loss: LossFunction) -> None:
        super().__init__()
        self.module = module
        self.loss = loss

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(batch)


class StepRunner:
    """Runs Adam steps on `parameters`, and retries a step with less memory if it does not fit."""

    def __init__(
        self,
        module: nn.Module,
        parameters: Sequence[Tensor],
        loss: LossFunction,
        schedule: Schedule,
        runtime: Runtime,
    ) -> None:
        self.optimizer = torch.optim.Adam(parameters, weight_decay=schedule.weight_decay, fused=True)
        self._parameters = list(parameters)
        self._loss_module = distributed.wrap_in_ddp(_LossModule(module, loss))
        self._encoders = [submodule for submodule in module.modules() if isinstance(submodule, Encoder)]
        self._runtime = runtime
        self._scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)
        self._micro_batch_size = schedule.micro_batch_size

    def run_step(self, batch: Batch, global_batch_size: int, learning_rate: float) -> Tensor:
        """Update the parameters.

        Args:
            batch: This process's shard of the batch.
            global_batch_size: The number of samples in all shards.
            learning_rate: The learning rate of this step.

        Returns:
            The shard's contribution to the batch's mean loss, on the device.
        """
        while True:
            try:
                loss = self._accumulate_gradients(batch, global_batch_size)
                break
            except torch.OutOfMemoryError:
                self._reduce_memory_use(len(batch.inputs))
            except ValueError as error:
                if "more than 1 value per channel" not in str(error):
                    raise
                raise ArgumentError(
                    "BatchNorm cannot train on one scan whose feature map has one cell. Use a smaller --voxel-size."
                ) from error
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self._scaler.step(self.optimizer)
        self._scaler.update()
        return loss

    def _accumulate_gradients(self, batch: Batch, global_batch_size: int) -> Tensor:
        self.optimizer.zero_grad()
        batch_size = len(batch.inputs)
        micro_batch_count = math.ceil(batch_size / (self._micro_batch_size or batch_size))
        total_loss = batch.inputs.new_zeros(())
        for index in range(micro_batch_count):
            rows = slice(
                index * batch_size // micro_batch_count, (index + 1) * batch_size // micro_batch_count
            )
            targets = {name: values[rows] for name, values in batch.targets.items()}
            micro_batch = Batch(batch.inputs[rows], targets)
            # Shards can have different numbers of micro-batches, so only the last one may synchronize.
            is_last = index == micro_batch_count - 1
            with nullcontext() if is_last else distributed.defer_gradient_sync(self._loss_module):
                with self._runtime.autocast():
                    loss = self._loss_module(micro_batch) * (len(micro_batch.inputs) / global_batch_size)
                # DistributedDataParallel divides the summed gradients by the number of processes.
                self._scaler.scale(loss * distributed.get_world_size()).backward(inputs=self._parameters)
            total_loss += loss.detach()
        return total_loss

    def _reduce_memory_use(self, batch_size: int) -> None:
        """Enable activation recomputation, which changes no gradient. After that, halve the micro-batch."""
        if distributed.get_world_size() > 1:
            raise DeviceOutOfMemoryError(
                f"A GPU ran out of memory on {batch_size} scans. Lower --batch-size, or add processes."
            )
        if any(not encoder.recompute_activations for encoder in self._encoders):
            for encoder in self._encoders:
                encoder.recompute_activations = True
        elif (current_size := min(self._micro_batch_size or batch_size, batch_size)) > 1:
            self._micro_batch_size = current_size // 2
        else:
            raise DeviceOutOfMemoryError(
                "One scan does not fit in the GPU's memory. Stop other programs that use the GPU, "
                "or train with a larger --voxel-size."
            )
