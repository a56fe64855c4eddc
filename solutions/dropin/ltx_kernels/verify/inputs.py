"""Random inputs for each class of model, in the form that its pipeline gives them.

Timesteps and guidance scales are values that bf16 holds exactly, also when multiplied by 1000.
Otherwise their rounding would outweigh every other error, in stock and patched models alike.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import VerifyError
from .subject import import_diffusers

Inputs = dict[str, Any]
Draw = Callable[..., Tensor]


@dataclasses.dataclass(frozen=True)
class Size:
    """Of the latents, as the autoencoder takes them, and of the prompt."""

    frames: int
    height: int
    width: int
    text_tokens: int = 0
    #: Image to video: each token has a timestep, and the first frame's are 0.
    timestep_per_token: bool = False

    def __str__(self) -> str:
        parts = [f"latents of {self.frames}x{self.height}x{self.width}"] if self.frames else []
        parts += [f"{self.text_tokens} text tokens"] if self.text_tokens else []
        parts += ["a timestep for each token"] if self.timestep_per_token else []
        return ", ".join(parts)


def _timesteps(batch: int, size: Size, frame_tokens: int) -> Tensor:
    if not size.timestep_per_token:
        return torch.full((batch,), 700.0)
    timesteps = torch.full((batch, size.frames * frame_tokens), 700.0)
    timesteps[:, :frame_tokens] = 0
    return timesteps


def _prompt_mask(size: Size, *shares: float) -> Tensor:
    """For prompts that fill these shares of the text tokens. The rest is padding."""
    lengths = torch.tensor([[max(1, round(share * size.text_tokens))] for share in shares])
    return torch.arange(size.text_tokens) < lengths


def _positions(*lengths: int) -> Tensor:
    return torch.cartesian_prod(*map(torch.arange, lengths))


def _ltx(config: Any, size: Size, draw: Draw) -> Inputs:
    frame_tokens = size.height * size.width
    return {
        "hidden_states": draw(2, size.frames * frame_tokens, config.in_channels),
        "encoder_hidden_states": draw(2, size.text_tokens, config.caption_channels),
        "encoder_attention_mask": _prompt_mask(size, 0.16, 0.7),
        "timestep": _timesteps(2, size, frame_tokens),
        "num_frames": size.frames,
        "height": size.height,
        "width": size.width,
        "rope_interpolation_scale": (8 / 25, 32, 32),
    }


def _wan(config: Any, size: Size, draw: Draw) -> Inputs:
    _, patch_height, patch_width = config.patch_size
    frame_tokens = (size.height // patch_height) * (size.width // patch_width)
    image = draw(1, 257, config.image_dim) if config.image_dim else None
    return {
        "hidden_states": draw(1, config.in_channels, size.frames, size.height, size.width),
        "encoder_hidden_states": draw(1, size.text_tokens, config.text_dim),
        "encoder_hidden_states_image": image,
        "timestep": _timesteps(1, size, frame_tokens),
    }


def _packed(config: Any, size: Size, draw: Draw) -> Inputs:
    """What FLUX and Qwen-Image have in common: a token is two by two latents."""
    image = draw(1, (size.height // 2) * (size.width // 2), config.in_channels)
    return {
        "hidden_states": image,
        "encoder_hidden_states": draw(1, size.text_tokens, config.joint_attention_dim),
        "timestep": image.new_full((1,), 0.5),
        "guidance": torch.full((1,), 4.0) if config.guidance_embeds else None,
    }


def _flux(config: Any, size: Size, draw: Draw) -> Inputs:
    pooled = draw(1, config.pooled_projection_dim)
    return _packed(config, size, draw) | {
        "pooled_projections": pooled,
        "img_ids": _positions(1, size.height // 2, size.width // 2).to(pooled.dtype),
        "txt_ids": pooled.new_zeros(size.text_tokens, 3),
    }


def _flux2(config: Any, size: Size, draw: Draw) -> Inputs:
    return _packed(config, size, draw) | {
        "img_ids": _positions(1, size.height // 2, size.width // 2, 1)[None],
        "txt_ids": _positions(1, 1, 1, size.text_tokens)[None],
    }


def _qwen(config: Any, size: Size, draw: Draw) -> Inputs:
    # The pipeline passes no mask for a single prompt, which has no padding.
    inputs = _packed(config, size, draw) | {
        "img_shapes": [[(1, size.height // 2, size.width // 2)]]
    }
    if config.use_additional_t_cond:
        inputs["additional_t_cond"] = torch.zeros(1, dtype=torch.long)
    return inputs


def _cosmos(config: Any, size: Size, draw: Draw) -> Inputs:
    video = draw(1, config.in_channels, size.frames, size.height, size.width)
    is_projected = config.use_crossattn_projection
    text_width = config.crossattn_proj_in_channels if is_projected else config.text_embed_dim
    return {
        "hidden_states": video,
        "encoder_hidden_states": draw(1, size.text_tokens, text_width),
        "padding_mask": video.new_zeros(1, 1, size.height, size.width),
        "timestep": video.new_full((1,), 0.5),
    }


def _kandinsky5(config: Any, size: Size, draw: Draw) -> Inputs:
    # The conditioning frames and their mask follow the latents' channels.
    channels = 2 * config.in_visual_dim + 1 if config.visual_cond else config.in_visual_dim
    lengths = (size.frames, size.height, size.width)
    video = draw(1, *lengths, channels)
    patches = zip(lengths, config.patch_size, strict=True)
    return {
        "hidden_states": video,
        "encoder_hidden_states": draw(1, size.text_tokens, config.in_text_dim),
        "pooled_projections": draw(1, config.in_text_dim2),
        "timestep": video.new_full((1,), 500),
        "visual_rope_pos": [torch.arange(length // patch) for length, patch in patches],
        "text_rope_pos": torch.arange(size.text_tokens),
        "scale_factor": (1, 2, 2),
    }


def _lumina2(config: Any, size: Size, draw: Draw) -> Inputs:
    return {
        "hidden_states": draw(1, config.in_channels, size.height, size.width),
        "encoder_hidden_states": draw(1, size.text_tokens, config.cap_feat_dim),
        "encoder_attention_mask": _prompt_mask(size, 0.5),
        "timestep": torch.full((1,), 0.5),
    }


def _hunyuan(config: Any, size: Size, draw: Draw) -> Inputs:
    video = draw(1, config.in_channels, size.frames, size.height, size.width)
    return {
        "hidden_states": video,
        "encoder_hidden_states": draw(1, size.text_tokens, config.text_embed_dim),
        "encoder_attention_mask": _prompt_mask(size, 0.3).to(video.dtype),
        "pooled_projections": draw(1, config.pooled_projection_dim),
        "timestep": video.new_full((1,), 500),
        "guidance": video.new_full((1,), 4000) if config.guidance_embeds else None,
    }


def _z_image(config: Any, size: Size, draw: Draw) -> Inputs:
    lengths = (size.text_tokens, max(1, size.text_tokens // 8))  # A prompt and a negative one.
    return {
        "x": [draw(config.in_channels, 1, size.height, size.width) for _ in lengths],
        "cap_feats": [draw(length, config.cap_feat_dim) for length in lengths],
        "t": torch.full((2,), 0.5),
    }


def _sd3(config: Any, size: Size, draw: Draw) -> Inputs:
    return {
        "hidden_states": draw(2, config.in_channels, size.height, size.width),
        "encoder_hidden_states": draw(2, size.text_tokens, config.joint_attention_dim),
        "pooled_projections": draw(2, config.pooled_projection_dim),
        "timestep": torch.full((2,), 500.0),
    }


def _ltx2(config: Any, size: Size, draw: Draw) -> Inputs:
    """The audio lasts as long as the video, at 25 latents and 24 frames a second."""
    frame_tokens = size.height * size.width
    audio_frames = round(25 * (config.vae_scale_factors[0] * (size.frames - 1) + 1) / 24)
    widths = config.cross_attention_dim, config.audio_cross_attention_dim
    if config.use_prompt_embeddings:
        widths = config.caption_channels, config.caption_channels
    mask = _prompt_mask(size, 1, 1)  # The pipeline's connectors fill the padding with registers.
    return {
        "hidden_states": draw(2, size.frames * frame_tokens, config.in_channels),
        "audio_hidden_states": draw(2, audio_frames, config.audio_in_channels),
        "encoder_hidden_states": draw(2, size.text_tokens, widths[0]),
        "audio_encoder_hidden_states": draw(2, size.text_tokens, widths[1]),
        "encoder_attention_mask": mask,
        "audio_encoder_attention_mask": mask,
        "timestep": _timesteps(2, size, frame_tokens),
        "audio_timestep": torch.full((2,), 700.0),
        "sigma": torch.full((2,), 700.0),
        "num_frames": size.frames,
        "height": size.height,
        "width": size.width,
        "audio_num_frames": audio_frames,
    }


def _cogvideox(config: Any, size: Size, draw: Draw) -> Inputs:
    frame_patch = config.patch_size_t or 1
    grid = (
        -(-size.frames // frame_patch),
        *(x // config.patch_size for x in (size.height, size.width)),
    )
    video = draw(2, grid[0] * frame_patch, config.in_channels, size.height, size.width)
    inputs: Inputs = {
        "hidden_states": video,
        "encoder_hidden_states": draw(2, size.text_tokens, config.text_embed_dim),
        "timestep": torch.full((2,), 500.0),
        "ofs": torch.full((1,), 2.0) if config.ofs_embed_dim else None,
    }
    if config.use_rotary_positional_embeddings:
        inputs["image_rotary_emb"] = import_diffusers().models.embeddings.get_3d_rotary_pos_embed(
            config.attention_head_dim, ((0, 0), grid[1:]), grid[1:], grid[0], device=video.device
        )
    return inputs


def _chroma(config: Any, size: Size, draw: Draw) -> Inputs:
    positions = _positions(1, size.height // 2, size.width // 2)
    image = draw(1, len(positions), config.in_channels)
    mask = torch.cat([_prompt_mask(size, 0.16), image.new_ones(image.shape[:2])], dim=1)
    return {
        "hidden_states": image,
        "encoder_hidden_states": draw(1, size.text_tokens, config.joint_attention_dim),
        "timestep": image.new_full((1,), 0.5),
        "img_ids": positions.to(image.dtype),
        "txt_ids": image.new_zeros(size.text_tokens, 3),
        "attention_mask": mask,
    }


def _hunyuan15(config: Any, size: Size, draw: Draw) -> Inputs:
    """Image to video. With 1000 tokens of text come 256 of ByT5 and 729 of the image."""
    glyphs = dataclasses.replace(size, text_tokens=math.ceil(0.256 * size.text_tokens))
    video = draw(1, config.in_channels, size.frames, size.height, size.width)
    return {
        "hidden_states": video,
        "timestep": video.new_full((1,), 500),
        "timestep_r": video.new_full((1,), 250) if config.use_meanflow else None,
        "encoder_hidden_states": draw(1, size.text_tokens, config.text_embed_dim),
        "encoder_attention_mask": _prompt_mask(size, 0.16).to(video.dtype),
        "encoder_hidden_states_2": draw(1, glyphs.text_tokens, config.text_embed_2_dim),
        "encoder_attention_mask_2": _prompt_mask(glyphs, 0.1).to(video.dtype),
        "image_embeds": draw(1, math.ceil(0.729 * size.text_tokens), config.image_embed_dim),
    }


def _pixart(config: Any, size: Size, draw: Draw) -> Inputs:
    """PixArt-Alpha reads the size of the picture too."""
    inputs = _sana(config, size, draw)
    sides = inputs["hidden_states"].new_tensor([[1024, 1024]] * 2)
    return inputs | {
        "added_cond_kwargs": {"resolution": sides, "aspect_ratio": sides[:, :1] / 1024}
    }


def _unet(config: Any, size: Size, draw: Draw) -> Inputs:
    text = draw(2, size.text_tokens, config.encoder_hid_dim or config.cross_attention_dim)
    inputs: Inputs = {
        "sample": draw(2, config.in_channels, size.height, size.width),
        "encoder_hidden_states": text,
        "timestep": torch.tensor(500.0),
    }
    if config.addition_embed_type == "text_time":
        sizes_and_crop = text.new_tensor([[1024, 1024, 0, 0, 1024, 1024]] * 2)
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        inputs["added_cond_kwargs"] = {"text_embeds": draw(2, pooled), "time_ids": sizes_and_crop}
    return inputs


def _sana(config: Any, size: Size, draw: Draw) -> Inputs:
    return {
        "hidden_states": draw(2, config.in_channels, size.height, size.width),
        "encoder_hidden_states": draw(2, size.text_tokens, config.caption_channels),
        "encoder_attention_mask": _prompt_mask(size, 0.16, 0.7),
        "timestep": torch.full((2,), 500.0),
    }


def _unconditional_unet(config: Any, size: Size, draw: Draw) -> Inputs:
    sample = draw(1, config.in_channels, size.height, size.width)
    return {"sample": sample, "timestep": torch.tensor(500)}


def _text_encoder(config: Any, size: Size, _draw: Draw) -> Inputs:
    """A prime step walks through the vocabulary."""
    return {"input_ids": torch.arange(size.text_tokens)[None] * 7919 % config.vocab_size}


def _image_vae(config: Any, size: Size, draw: Draw) -> Inputs:
    return {"z": draw(1, config.latent_channels, size.height, size.width)}


def _ltx_vae(config: Any, size: Size, draw: Draw) -> Inputs:
    latents = draw(1, config.latent_channels, size.frames, size.height, size.width)
    timestep = latents.new_full((1,), 1 / 16) if config.timestep_conditioning else None
    return {"z": latents, "temb": timestep}


def _video_vae(config: Any, size: Size, draw: Draw) -> Inputs:
    return {"z": draw(1, config.latent_channels, size.frames, size.height, size.width)}


def _wan_vae(config: Any, size: Size, draw: Draw) -> Inputs:
    return {"z": draw(1, config.z_dim, size.frames, size.height, size.width)}


#: By the name of the class: what makes its inputs, and at which size unless another is asked for.
_KNOWN: dict[str, tuple[Callable[[Any, Size, Draw], Inputs], Size]] = {
    "LTXVideoTransformer3DModel": (_ltx, Size(21, 16, 22, 128)),
    "WanTransformer3DModel": (_wan, Size(21, 60, 104, 512)),
    "FluxTransformer2DModel": (_flux, Size(1, 128, 128, 512)),
    "Flux2Transformer2DModel": (_flux2, Size(1, 128, 128, 512)),
    "QwenImageTransformer2DModel": (_qwen, Size(1, 128, 128, 128)),
    "CosmosTransformer3DModel": (_cosmos, Size(1, 96, 170, 512)),
    "Kandinsky5Transformer3DModel": (_kandinsky5, Size(7, 64, 96, 256)),
    "Lumina2Transformer2DModel": (_lumina2, Size(1, 128, 128, 256)),
    "HunyuanVideoTransformer3DModel": (_hunyuan, Size(5, 90, 160, 256)),
    "ZImageTransformer2DModel": (_z_image, Size(1, 128, 128, 128)),
    "SD3Transformer2DModel": (_sd3, Size(1, 128, 128, 333)),
    "LTX2VideoTransformer3DModel": (_ltx2, Size(16, 16, 24, 1024)),
    "CogVideoXTransformer3DModel": (_cogvideox, Size(13, 60, 90, 226)),
    "ChromaTransformer2DModel": (_chroma, Size(1, 128, 128, 512)),
    "HunyuanVideo15Transformer3DModel": (_hunyuan15, Size(9, 30, 53, 1000)),
    "PixArtTransformer2DModel": (_pixart, Size(1, 128, 128, 300)),
    "UNet2DConditionModel": (_unet, Size(1, 128, 128, 77)),
    "SanaTransformer2DModel": (_sana, Size(1, 32, 32, 300)),
    "UNet2DModel": (_unconditional_unet, Size(1, 32, 32)),
    "CLIPTextModel": (_text_encoder, Size(0, 0, 0, 77)),
    "T5EncoderModel": (_text_encoder, Size(0, 0, 0, 512)),
    "AutoencoderKL": (_image_vae, Size(1, 128, 128)),
    "AutoencoderKLFlux2": (_image_vae, Size(1, 128, 128)),
    "AutoencoderKLLTXVideo": (_ltx_vae, Size(7, 16, 22)),
    "AutoencoderKLLTX2Video": (_ltx_vae, Size(7, 16, 24)),
    "AutoencoderKLHunyuanVideo": (_video_vae, Size(5, 32, 32)),
    "AutoencoderKLCogVideoX": (_video_vae, Size(3, 60, 90)),
    "AutoencoderDC": (_image_vae, Size(1, 32, 32)),
    "AutoencoderKLWan": (_wan_vae, Size(3, 60, 104)),
    "AutoencoderKLQwenImage": (_wan_vae, Size(1, 128, 128)),
}
CLASS_NAMES = tuple(_KNOWN)


def usual_size(class_name: str) -> Size:
    if class_name not in _KNOWN:
        raise VerifyError(
            f"inputs cannot be made for a {class_name}, only for: {', '.join(CLASS_NAMES)}"
        )
    return _KNOWN[class_name][1]


def make_inputs(model: Any, size: Size, dtype: torch.dtype, device: torch.device) -> Inputs:
    """The same inputs each time."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    with device:
        return _KNOWN[type(model).__name__][0](model.config, size, draw)
