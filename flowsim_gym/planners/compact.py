"""The base of the compact planners, whose encoders read the built-in sensor."""

from torch import Tensor, nn

from flowsim_gym.planners.base import Planner, Tensors, fingerprint_of
from flowsim_gym.world import sensor


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride) // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class CompactPlanner(Planner):
    architecture: str
    encoder: nn.Module
    reads_builtin_sensor = True

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.encoder, f"sensor {sensor.VERSION}")

    def encode(self, sensors: Tensors) -> Tensor:
        return self.encoder(sensors["bev"])
