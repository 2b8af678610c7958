from torch import Tensor, nn


class PoolMixer(nn.Module):
    """Replace each token by its neighbourhood's mean minus itself, as PoolFormer does."""

    def __init__(self, dim: int, grid: tuple[int, int], window: int = 3) -> None:
        super().__init__()
        self.pool = nn.AvgPool2d(window, stride=1, padding=window // 2, count_include_pad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) - x
