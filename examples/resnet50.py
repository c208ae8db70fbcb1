"""Convert the pretrained microsoft/resnet-50 and compare its logits on a photograph.

pip install ".[torch,image]" transformers
python examples/resnet50.py [PHOTOGRAPH]
"""

import argparse
import logging
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

import poolkit.torch
from poolkit.cli.demo import PHOTOGRAPH

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])
IMAGENET_DEVIATION = torch.tensor([0.229, 0.224, 0.225])


def load_pixels(path: Path) -> torch.Tensor:
    with Image.open(path) as image:
        square = ImageOps.fit(image.convert("RGB"), (224, 224))
    pixels = (torch.from_numpy(np.array(square)) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return pixels.permute(2, 0, 1)[None]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photograph", nargs="?", type=Path, default=PHOTOGRAPH)
    pixels = load_pixels(parser.parse_args().photograph)
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()

    before = model(pixels).logits[0]
    log = logging.getLogger("poolkit.torch")  # names the layers that are switched
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO)
    poolkit.torch.convert(model)
    after = model(pixels).logits[0]

    print(f"\n{'PyTorch':>9} {'poolkit':>9}")
    for label in after.topk(5).indices.tolist():
        print(f"{before[label]:9.4f} {after[label]:9.4f}  {model.config.id2label[label]}")
    torch.testing.assert_close(after, before)
    print(f"\nThe logits agree: the largest difference is {(after - before).abs().max():.1e}.")


if __name__ == "__main__":
    main()
