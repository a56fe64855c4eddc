"""The built-in models of ltx_kernels.verify, at a size that the simulator runs in a moment."""

import dataclasses
import sys
from pathlib import Path

from ltx_kernels.verify.built_in import BUILT_IN
from ltx_kernels.verify.inputs import Size

sys.path.append(str(Path(__file__).resolve().parents[1] / "dropin"))
from tiny_configs import ONE_HEAD_OF_64, TINY

IMAGE, VIDEO = Size(1, 8, 8, 6), Size(2, 4, 4, 6)
CONDITIONED = dataclasses.replace(VIDEO, timestep_per_token=True)

#: The size of the inputs, by the name of the built-in model. With smaller ones, chance would decide
#: too much of the two errors that are compared.
SIZES = {
    "ltx": VIDEO,
    "ltx_i2v": CONDITIONED,
    "flux": Size(1, 12, 12, 6),
    "flux2": IMAGE,
    "qwen": IMAGE,
    "wan": Size(2, 8, 8, 6),
    "wan22": Size(2, 8, 8, 6, timestep_per_token=True),
    "hunyuan": Size(2, 8, 8, 6),
    "z_image": IMAGE,
    "cosmos": IMAGE,
    "kandinsky5": Size(2, 8, 8, 6),
    "lumina2": IMAGE,
    "sdxl": Size(1, 16, 16, 6),
    "vae": Size(1, 16, 16),
    "ltx_vae": Size(2, 4, 4),
    "wan_vae": Size(2, 4, 4),
    "ltx2_vae": Size(2, 3, 3),
    "hunyuan_vae": Size(2, 3, 3),
    "cogvideox_vae": Size(3, 4, 4),
    "sana_vae": Size(1, 8, 8),
    "flux512": IMAGE,
    "sd15": Size(1, 24, 16, 6),
    "sana": Size(1, 4, 4, 6),
    "sd35": IMAGE,
    "ltx2": VIDEO,
    "cogvideox": Size(2, 8, 8, 6),
    "chroma": Size(1, 12, 12, 6),
    "hunyuan15": VIDEO,
    "pixart": IMAGE,
    "ddpm": Size(1, 16, 16),
    "clip": Size(0, 0, 0, 40),
    "t5": Size(0, 0, 0, 40),
}


def register(name):
    """Adds the tiny form of a built-in model to the built-in ones, and returns its name."""
    full, size = BUILT_IN[name], SIZES[name]
    BUILT_IN[f"tiny {name}"] = dataclasses.replace(
        full,
        description=f"a tiny {full.class_name}, {size}",
        config=full.config | TINY[full.class_name] | ONE_HEAD_OF_64.get(full.class_name, {}),
        size=size,
    )
    return f"tiny {name}"
