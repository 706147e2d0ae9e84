"""Video encoders that follow the factory protocol, some with a flaw."""

import torch

from mm_assets.grid import Grid


class Pooling:
    grid = Grid(spatial=8, temporal=4, channels=3)

    def encode(self, pixels):
        return pixels[:, :, ::4].float().unflatten(3, (-1, 8)).unflatten(5, (-1, 8)).mean((4, 6))


class Cramped(Pooling):
    def __init__(self, room):
        self.room, self.batches = room, []

    def encode(self, pixels):
        self.batches.append(len(pixels))
        if len(pixels) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().encode(pixels)


class Overflowing(Pooling):
    """White is NaN in half precision, black is NaN in any, and red is far out of range."""

    def encode(self, pixels):
        latents = super().encode(pixels)
        for latent in latents:
            colour = latent.mean((1, 2, 3)).round(decimals=2).tolist()
            if colour == [-1, -1, -1] or (colour == [1, 1, 1] and pixels.dtype != torch.float32):
                latent[0, 0, 0, 0] = torch.nan
            elif colour == [1, -1, -1]:
                latent *= 5000
        return latents
