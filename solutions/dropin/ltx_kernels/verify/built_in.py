"""The configurations of real models, for use with random weights."""

import dataclasses
from typing import Any

from .inputs import Size


@dataclasses.dataclass(frozen=True)
class BuiltIn:
    description: str
    class_name: str
    #: Where the model differs from the defaults of its class.
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: If it is not the usual one of the class.
    size: Size | None = None
    library: str = "diffusers"


BUILT_IN = {
    "ltx": BuiltIn("LTX-Video 2B, 2 x 7392 tokens", "LTXVideoTransformer3DModel"),
    "flux": BuiltIn(
        "FLUX.1 dev, 4096 + 512 tokens", "FluxTransformer2DModel", {"guidance_embeds": True}
    ),
    "qwen": BuiltIn("Qwen-Image, 4096 + 128 tokens", "QwenImageTransformer2DModel"),
    "wan": BuiltIn(
        "Wan 2.1 1.3B, 32760 tokens",
        "WanTransformer3DModel",
        {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
    ),
    "sdxl": BuiltIn(
        "SDXL UNet, 2 x 128x128 latents",
        "UNet2DConditionModel",
        {
            "sample_size": 128,
            "block_out_channels": (320, 640, 1280),
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            "transformer_layers_per_block": (1, 2, 10),
            "attention_head_dim": (5, 10, 20),  # This class reads it as the number of heads.
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        },
    ),
    "vae": BuiltIn(
        "AutoencoderKL, decoding 1024x1024",
        "AutoencoderKL",
        {
            "sample_size": 1024,
            "block_out_channels": (128, 256, 512, 512),
            "down_block_types": ("DownEncoderBlock2D",) * 4,
            "up_block_types": ("UpDecoderBlock2D",) * 4,
            "layers_per_block": 2,
        },
    ),
    "ltx_i2v": BuiltIn(
        "LTX-Video 2B from an image, 2 x 7392 tokens",
        "LTXVideoTransformer3DModel",
        size=Size(21, 16, 22, 128, timestep_per_token=True),
    ),
    "wan22": BuiltIn(
        "Wan 2.2 TI2V-5B, 6 of 30 layers, 27280 tokens",
        "WanTransformer3DModel",
        {
            "num_attention_heads": 24,
            "ffn_dim": 14336,
            "in_channels": 48,
            "out_channels": 48,
            "num_layers": 6,
        },
        Size(31, 44, 80, 512, timestep_per_token=True),
    ),
    "flux2": BuiltIn(
        "FLUX.2 dev, 2 + 12 of 8 + 48 layers, 4096 + 512 tokens",
        "Flux2Transformer2DModel",
        {"num_layers": 2, "num_single_layers": 12},
    ),
    "hunyuan": BuiltIn(
        "HunyuanVideo, 3 + 6 of 20 + 40 layers, 17 frames: 18000 + 256 tokens",
        "HunyuanVideoTransformer3DModel",
        {"num_layers": 3, "num_single_layers": 6},
    ),
    "z_image": BuiltIn(
        "Z-Image, 15 of 30 layers, 2 x (4096 + 128) tokens",
        "ZImageTransformer2DModel",
        {"n_layers": 15},
    ),
    "cosmos": BuiltIn(
        "Cosmos Predict2 2B, 4080 tokens",
        "CosmosTransformer3DModel",
        {
            "num_attention_heads": 16,
            "rope_scale": (1.0, 4.0, 4.0),
            "extra_pos_embed_type": None,
            # The padding mask comes as a channel of the latents. Resizing it needs torchvision.
            "in_channels": 17,
            "concat_padding_mask": False,
        },
    ),
    "kandinsky5": BuiltIn(
        "Kandinsky 5 Video Lite, 12 of 32 layers, 25 frames: 10752 tokens",
        "Kandinsky5Transformer3DModel",
        {
            "in_visual_dim": 16,
            "out_visual_dim": 16,
            "model_dim": 1792,
            "ff_dim": 7168,
            "num_visual_blocks": 12,
            "visual_cond": True,
        },
    ),
    "lumina2": BuiltIn(
        "Lumina Image 2.0, 20 of 26 layers, 4096 + 128 tokens",
        "Lumina2Transformer2DModel",
        {"cap_feat_dim": 2304, "num_layers": 20},
    ),
    "ltx_vae": BuiltIn("LTX-Video VAE, decoding 49 frames of 512x704", "AutoencoderKLLTXVideo"),
    "wan_vae": BuiltIn("Wan 2.1 VAE, decoding 9 frames of 480x832", "AutoencoderKLWan"),
    "ltx2_vae": BuiltIn("LTX-2 VAE, decoding 49 frames of 512x768", "AutoencoderKLLTX2Video"),
    "hunyuan_vae": BuiltIn(
        "HunyuanVideo VAE, decoding a tile of 17 frames of 256x256", "AutoencoderKLHunyuanVideo"
    ),
    "cogvideox_vae": BuiltIn(
        "CogVideoX VAE, decoding 9 frames of 480x720", "AutoencoderKLCogVideoX"
    ),
    "sana_vae": BuiltIn(
        "Sana's AutoencoderDC, decoding 1024x1024",
        "AutoencoderDC",
        {
            "encoder_block_types": ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3,
            "decoder_block_types": ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3,
            "upsample_block_type": "interpolate",
            "downsample_block_type": "Conv",
        },
    ),
    "flux512": BuiltIn(
        "FLUX.1 dev at 512x512, 1024 + 512 tokens",
        "FluxTransformer2DModel",
        {"guidance_embeds": True},
        Size(1, 64, 64, 512),
    ),
    "sd15": BuiltIn(
        "Stable Diffusion 1.5 UNet, 2 x 64x64 latents",
        "UNet2DConditionModel",
        {"sample_size": 64, "cross_attention_dim": 768},
        Size(1, 64, 64, 77),
    ),
    "sana": BuiltIn("Sana 1.6B, 2 x 1024 tokens", "SanaTransformer2DModel"),
    "sd35": BuiltIn(
        "Stable Diffusion 3.5 Medium, 2 x (4096 + 333) tokens",
        "SD3Transformer2DModel",
        {
            "num_layers": 24,
            "num_attention_heads": 24,
            "caption_projection_dim": 1536,
            "dual_attention_layers": tuple(range(13)),
            "qk_norm": "rms_norm",
        },
    ),
    "ltx2": BuiltIn(
        "LTX-2, 8 of 48 layers, 2 x 6144 video and 2 x 126 audio tokens",
        "LTX2VideoTransformer3DModel",
        {"num_layers": 8, "rope_type": "split"},
    ),
    "cogvideox": BuiltIn(
        "CogVideoX 5B, 4 of 42 layers, 2 x (17550 + 226) tokens",
        "CogVideoXTransformer3DModel",
        {"num_attention_heads": 48, "num_layers": 4, "use_rotary_positional_embeddings": True},
    ),
    "chroma": BuiltIn(
        "Chroma, 8 + 16 of 19 + 38 layers, 4096 + 512 tokens",
        "ChromaTransformer2DModel",
        {"num_layers": 8, "num_single_layers": 16},
    ),
    "hunyuan15": BuiltIn(
        "HunyuanVideo 1.5, 12 of 54 layers, 33 frames: 14310 + 1985 tokens",
        "HunyuanVideo15Transformer3DModel",
        {"num_layers": 12},
    ),
    "pixart": BuiltIn(
        "PixArt-Sigma, 2 x 4096 tokens",
        "PixArtTransformer2DModel",
        {"caption_channels": 4096, "use_additional_conditions": False},
    ),
    "ddpm": BuiltIn(
        "The UNet of DDPM for CIFAR-10, one 32x32 image",
        "UNet2DModel",
        {
            "sample_size": 32,
            "block_out_channels": (128, 256, 256, 256),
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
            "attention_head_dim": None,
            "downsample_padding": 0,
            "flip_sin_to_cos": False,
            "freq_shift": 1,
            "norm_eps": 1e-6,
        },
    ),
    "clip": BuiltIn(
        "CLIP-L text encoder, 77 tokens",
        "CLIPTextModel",
        {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12},
        library="transformers",
    ),
    "t5": BuiltIn(
        "T5-XXL encoder, 512 tokens",
        "T5EncoderModel",
        {
            "d_model": 4096,
            "d_ff": 10240,
            "num_heads": 64,
            "num_layers": 24,
            "feed_forward_proj": "gated-gelu",
        },
        library="transformers",
    ),
}
