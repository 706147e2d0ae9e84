"""What a diffusers pipeline hands its transformer and its VAE, found by running the pipeline's own `__call__`."""

import inspect
from contextlib import contextmanager
from functools import cache, cached_property
from unittest import mock

import torch
import transformers
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image
from transformers.modeling_outputs import BaseModelOutput

from tests.pipelines import PIPELINES, load_pipeline, tiny_pipeline

# The transformers' names for the tensors that the pipelines' `__call__` takes.
ARGUMENTS = {
    "encoder_hidden_states": "prompt_embeds",
    "pooled_projections": "pooled_prompt_embeds",
    "text_embeds": "pooled_prompt_embeds",
    "encoder_attention_mask": "prompt_attention_mask",
    "encoder_hidden_states_mask": "prompt_embeds_mask",
    "encoder_hidden_states_image": "image_embeds",
}


class Reached(Exception):
    """Stops a pipeline at the call that was looked for, and carries that call's arguments."""


@contextmanager
def stopped_at(owner, method):
    """Gives a dict that holds the arguments of the method's first call, which also ends the block."""
    arguments, signature = {}, inspect.signature(getattr(owner, method))

    def stop(*positional, **named):
        arguments.update(signature.bind(*positional, **named).arguments)
        raise Reached

    try:
        with mock.patch.object(owner, method, stop):
            yield arguments
    except Reached:
        return
    raise AssertionError(f"The pipeline never called {method}.")


@cache
def remembering_t5(folder):
    """t5-small, run once for each row of ids and mask: many pipelines ask it the same, and it is slow."""
    model = transformers.T5EncoderModel.from_pretrained(folder)
    forward = model.forward

    @cache
    def states(ids, mask):
        return forward(torch.tensor([ids]), mask and torch.tensor([mask])).last_hidden_state

    def remembered(input_ids, attention_mask=None, output_hidden_states=False):
        assert not output_hidden_states
        masks = [None] * len(input_ids) if attention_mask is None else map(tuple, attention_mask.long().tolist())
        return BaseModelOutput(torch.cat([*map(states, map(tuple, input_ids.tolist()), masks)]))

    model.forward = remembered
    return model


@cache
def t5_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


class Oracle:
    """`frames` are always uint8 `[T, H, W, 3]`, and `latents` are `[B, C, T, H, W]`."""

    def __init__(self, name, folder=None):
        """Without a `folder`, this is the shared tiny pipeline of that name."""
        self.name, suffix, options = name, PIPELINES[name][2], {"torch_dtype": torch.float32}
        if folder is None and suffix is not None:
            options[f"text_encoder{suffix}"] = remembering_t5(tiny_pipeline("wan") / "text_encoder")
            options[f"tokenizer{suffix}"] = t5_tokenizer(tiny_pipeline("wan") / "tokenizer")
        self.pipeline = load_pipeline(name, folder, **options)
        self.denoiser = self.pipeline.components.get("transformer") or self.pipeline.unet
        self.parameters = inspect.signature(self.pipeline.__call__).parameters

    def run(self, prompts, frames, **more):
        """Generate something of the shape of `frames`, from its first frame if need be. Text has all its defaults."""
        length, height, width, _ = frames.shape
        options = {"num_frames": length, "height": height, "width": width, "max_area": height * width}
        options |= {"use_resolution_binning": False, "num_inference_steps": 2, "guidance_scale": 1.0}
        if self.name.endswith("_i2v") or self.name in ("cosmos_video", "cosmos2_video"):
            first = Image.fromarray(frames[0])
            options["image"] = [first] * len(prompts) if self.name.startswith("cogvideox") else first
        options |= more
        with mock.patch.object(DiagonalGaussianDistribution, "sample", lambda posterior, *_, **__: posterior.mode()):
            self.pipeline(prompt=prompts, **{name: options[name] for name in options.keys() & self.parameters})

    def call(self, prompts, frames, **more):
        """The arguments of the transformer's first call. Without guidance, that is the conditional branch."""
        with stopped_at(self.denoiser, "forward") as arguments:
            self.run(prompts, frames, **more)
        return arguments

    def tensors(self, prompts, frames, **more):
        """What the transformer is conditioned on, under the names of a batch."""
        call = self.call(prompts, frames, **more)
        given = call | call.get("added_cond_kwargs", {})
        tensors = {name: given[key] for key, name in ARGUMENTS.items() if given.get(key) is not None}
        if "prompt_embeds_mask" in self.parameters:
            # Qwen-Image leaves out a mask of all ones.
            tensors.setdefault("prompt_embeds_mask", torch.ones(tensors["prompt_embeds"].shape[:2], dtype=torch.long))
        if self.replaces_noise:
            first, rest = call["hidden_states"].tensor_split([1], 2)
            tensors["condition"] = torch.cat([first, torch.zeros_like(rest)], 2)
        elif self.name.endswith("_i2v"):
            inputs = call["hidden_states"].transpose(1, self.channel_axis)
            tensors["condition"] = inputs[:, self.denoiser.config.out_channels :]
        return tensors

    @property
    def replaces_noise(self):
        """Wan 2.2's TI2V puts the condition's first frame in place of the noise, and adds no channels."""
        return self.name == "wan22_ti2v_i2v"

    @property
    def channel_axis(self):
        return 2 if self.name.startswith("cogvideox") else 1

    def filling(self, latents):
        """CogVideoX 1.5 has patches of two frames, so it denoises one more frame where their number is odd."""
        return -latents.shape[2] % (self.denoiser.config.get("patch_size_t") or 1)

    def filled(self, condition):
        """A trainer adds that frame to a batch's condition at the end, as zeros, and to its latents at the front."""
        return torch.cat([condition, torch.zeros_like(condition[:, :, : self.filling(condition)])], 2)

    def laid_out(self, latents):
        """In the layout of the pipeline's denoising loop."""
        if self.name.startswith("cogvideox"):
            return torch.cat([latents[:, :, : self.filling(latents)], latents], 2).transpose(1, 2)
        if self.name.startswith("ltx"):
            return self.pipeline._pack_latents(latents)
        if self.name.startswith(("flux", "qwen")):
            return self.pipeline._pack_latents(latents, *latents[:, :, 0].shape)
        return latents[:, :, 0] if self.name in ("sd3", "sdxl", "pixart_sigma", "sana") else latents

    @torch.no_grad()
    def mode(self, frames):
        """The VAE's own encoding, unscaled."""
        pictures, vae = [Image.fromarray(frame) for frame in frames], self.pipeline.vae
        processor = getattr(self.pipeline, "video_processor", None) or self.pipeline.image_processor
        pixels = processor.preprocess(pictures)
        is_flat = type(vae).__name__ in ("AutoencoderKL", "AutoencoderDC")
        [encoded] = vae.encode(pixels if is_flat else pixels.transpose(0, 1)[None], return_dict=False)
        mode = encoded if torch.is_tensor(encoded) else encoded.mode()
        return mode[:, :, None] if is_flat else mode

    def decoding(self, latents, frames):
        """The positional and the named arguments of `vae.decode`, when the denoising loop ends on `latents`."""
        if self.replaces_noise:
            # It ends on its condition whatever was denoised, so text to video with the same VAE stands in.
            return self._text_to_video.decoding(latents, frames)
        scheduler = self.pipeline.scheduler

        def step(*arguments, **options):
            return (self.laid_out(latents),) * len(type(scheduler).step(scheduler, *arguments, **options))

        step.__signature__ = inspect.signature(scheduler.step)
        with mock.patch.object(scheduler, "step", step), stopped_at(self.pipeline.vae, "decode") as arguments:
            self.run([""], frames)
        # In older diffusers, a wrapper hides the signature of `decode`.
        if "args" in arguments:
            return arguments["args"], arguments.get("kwargs", {})
        return [arguments.pop(next(iter(arguments)))], arguments

    @cached_property
    def _text_to_video(self):
        return Oracle("wan22_ti2v")

    def latents(self, frames):
        """The latents that the pipeline would have to end on, for the mode of `frames` to reach its decoder.

        Every pipeline unscales each value by a line, so two runs give the lines and no formula is restated here.
        """
        mode = self.mode(frames)
        zero, one = (self.decoding(torch.full_like(mode, at), frames)[0][0] for at in (0, 1))
        return (mode - zero.reshape(mode.shape)) / (one - zero).reshape(mode.shape)

    @torch.no_grad()
    def decoded(self, latents, frames):
        """What the pipeline's decoder makes of `latents`, which have the size of `frames`."""
        positional, named = self.decoding(latents, frames)
        decoded = self.pipeline.vae.decode(*positional, **named)[0][0]
        pixels = decoded.reshape(3, -1, *decoded.shape[-2:]).permute(1, 2, 3, 0)
        return (127.5 * (pixels.clamp(-1, 1) + 1)).round().byte().numpy()

    def predict(self, noisy, batch, frames):
        """The transformer's output on a batch. Timesteps, positions and sizes are as the pipeline makes them."""
        call = self.call([""] * len(noisy), frames)
        for arguments in (call, call.get("added_cond_kwargs", {})):
            for key in arguments.keys() & ARGUMENTS.keys():
                tensor = batch.get(ARGUMENTS[key])
                arguments[key] = tensor.float() if tensor is not None and tensor.is_floating_point() else tensor
        inputs = self.laid_out(noisy)
        if self.replaces_noise:
            inputs = torch.cat([batch["condition"][:, :, :1].float(), inputs[:, :, 1:]], 2)
        elif "condition" in batch:
            condition = batch["condition"].float().transpose(1, self.channel_axis)
            inputs = torch.cat([inputs, condition], self.channel_axis)
        first = next(iter(call))
        assert inputs.shape == call[first].shape
        [output] = self.denoiser(**call | {first: inputs})
        # PixArt predicts a variance too.
        return output.chunk(2, 1)[0] if self.name == "pixart_sigma" else output
