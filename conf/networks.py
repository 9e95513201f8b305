"""Image networks for `policy.module`. Each takes a row of flattened, channel-first pixels."""

import torch
from torch import Tensor, nn


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs))


class SmallConvNet(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, shape: list[int], width: int = 8) -> None:
        channels, rows, columns = shape
        super().__init__(
            nn.Unflatten(1, (channels, rows, columns)),
            nn.Conv2d(channels, width, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(2 * width * (rows // 4) * (columns // 4), 64),
            nn.ReLU(),
            nn.Linear(64, outputs),
        )


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride, self.added = outputs // inputs, outputs - inputs
        self.body = nn.Sequential(convolution(inputs, outputs, self.stride), nn.ReLU(), convolution(outputs, outputs))

    def forward(self, images: Tensor) -> Tensor:
        shortcut = nn.functional.pad(images[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, 0, self.added))
        return torch.relu(self.body(images) + shortcut)


class Jitter(nn.Module):
    """In training, each image is moved by up to `shift` pixels each way, and half of them are mirrored."""

    def __init__(self, shift: int) -> None:
        super().__init__()
        self.shift = shift

    def forward(self, images: Tensor) -> Tensor:
        if self.training and self.shift:
            (count, _, height, width), device = images.shape, images.device
            top, left = torch.randint(2 * self.shift + 1, (2, count, 1, 1), device=device)
            image, rows, columns = (torch.arange(size, device=device) for size in (count, height, width))
            columns = torch.where(torch.rand(count, 1, 1, device=device) < 0.5, columns, width - 1 - columns)
            padded = nn.functional.pad(images, [self.shift] * 4).permute(0, 2, 3, 1)
            images = padded[image[:, None, None], top + rows[:, None], left + columns].permute(0, 3, 1, 2)
        return images.contiguous(memory_format=torch.channels_last)  # the layout of the quickest convolutions


class ResNet20(nn.Sequential):
    cuda_graph = True

    def __init__(self, inputs: int, outputs: int, shape: list[int], shift: int = 0) -> None:
        widths = [16] * 4 + [32] * 3 + [64] * 3
        super().__init__(
            nn.Sequential(nn.Unflatten(1, tuple(shape)), Jitter(shift)),
            convolution(shape[0], widths[0]),
            nn.ReLU(),
            *map(Residual, widths, widths[1:]),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(widths[-1], outputs),
        )
