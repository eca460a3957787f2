"""The settings under `recipe.images`, and the input that a model expects."""

from dataclasses import dataclass, replace

from harness.errors import require, require_choice
from harness.tasks.recipe import Labels

POLICIES = {"trivial": "TrivialAugmentWide", "rand": "RandAugment"}  # torchvision's names.


@dataclass
class ImageConfig:
    size: int | None  # The side of the square that the model sees. None: the model's own.
    fit: str  # How an oblong image gets square: `squash` it whole, or `crop` its middle.
    shift: float  # Largest random shift, as a share of the side.
    # Mirror half of the training images, and score the mean of both views. None: unless the
    # training images show that a mirror changes their labels.
    flip: bool | None
    alternate_flip: bool  # Mirror each image in every other epoch, and not at random.
    jitter: float  # Largest random change of brightness and of contrast, as a share.
    erase: float  # The share of images in which a random rectangle is erased.
    max_megapixels: float = 250.0  # A larger image is refused by its header.
    # The values of black and of white, in float and 16- or 32-bit images. None: the usual ones.
    range: list[float] | None = None
    max_zoom: float | None = None  # Without `size`: small images are enlarged this much at most.
    min_area: float = 1.0  # Random resized crops keep at least this share of the image.
    policy: str | None = None  # `trivial` for TrivialAugment, or `rand` for RandAugment.

    def __post_init__(self) -> None:
        def check(key: str, holds: bool, expected: str) -> None:
            require(holds, f"recipe.images.{key}", getattr(self, key), expected)

        check("size", self.size is None or self.size >= 8, "at least 8")
        check("shift", 0 <= self.shift <= 0.5, "0 to 0.5")
        check("jitter", 0 <= self.jitter < 1, "0 or more, and below 1")
        ends = self.range
        ascends = ends is None or (len(ends) == 2 and ends[0] < ends[1])
        check("range", ascends, "[black,white], such as [-1000,400]")
        check("max_zoom", self.max_zoom is None or self.max_zoom >= 1, "1 or more")
        check("min_area", 0 < self.min_area <= 1, "above 0, and at most 1")
        check("erase", 0 <= self.erase <= 1, "0 to 1")
        require_choice("recipe.images.fit", self.fit, ("squash", "crop"))
        require_choice("recipe.images.policy", self.policy or "rand", POLICIES)

    def settled(self, labels: Labels) -> "ImageConfig":
        """With the `flip` that the run's training images have decided, unless one was given."""
        return replace(self, flip=labels.get("flip", True)) if self.flip is None else self


@dataclass(frozen=True)
class InputSpec:
    """The preprocessing that a model expects. Its `input_spec` attribute overrides this one."""

    size: int = 32
    crop: float = 1.0  # The share of the side that is kept, about the middle.
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)  # Of values between 0 and 1.
    std: tuple[float, ...] = (0.25, 0.25, 0.25)
    fit: str = "crop"  # As in ImageConfig.
