"""Changes to an image that leave its lungs as they are, and so should leave its prediction."""

from collections.abc import Callable

from PIL import Image, ImageDraw, ImageFont, ImageOps


def _add_side_bars(image: Image.Image) -> Image.Image:
    return ImageOps.expand(image, (image.width // 6, 0))


def _pad_to_square(image: Image.Image) -> Image.Image:
    """Pad the shorter side with black. An image that is nearly square gets a margin of a tenth."""
    side = max(*image.size, round(1.1 * min(image.size)))
    padded = Image.new("L", (side, side))
    padded.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return padded


def _add_caption(image: Image.Image) -> Image.Image:
    """Return a copy with a line of text in a white footer below the image."""
    height = image.height // 10
    captioned = ImageOps.expand(image, (0, 0, 0, height), fill=255)
    font = ImageFont.load_default(max(0.6 * height, 1))
    position = (height // 2, image.height + height // 6)
    ImageDraw.Draw(captioned).text(position, "Figure 2. Day 5 after admission", 0, font)
    return captioned


def _add_corner_marker(image: Image.Image) -> Image.Image:
    """Return a copy with a small white square near the top left corner."""
    end = min(image.size) // 16
    start = end // 2
    marked_image = image.copy()
    marked_image.paste(255, (start, start, end, end))
    return marked_image


# Each value is the suffix of the file format to save in, and the transform to apply first.
PERTURBATIONS: dict[str, tuple[str, Callable[[Image.Image], Image.Image]]] = {
    "a black border of 2 pixels": (".png", lambda image: ImageOps.expand(image, 2)),
    "a white border": (".png", lambda image: ImageOps.expand(image, image.width // 24, 255)),
    "side bars": (".png", _add_side_bars),
    "padding to a square": (".png", _pad_to_square),
    "a caption": (".png", _add_caption),
    "a white marker in a corner": (".png", _add_corner_marker),
    "JPEG at quality 85": (".jpg", lambda image: image),
    "half size": (".png", lambda image: image.resize((image.width // 2, image.height // 2))),
    "a gamma of 0.8": (".png", lambda image: image.point(lambda v: round(255 * (v / 255) ** 0.8))),
    "inverted": (".png", ImageOps.invert),
}
