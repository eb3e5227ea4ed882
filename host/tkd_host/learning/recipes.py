"""How long each kind of training run runs, and what weighs in its loss."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tkd_core.costmodel.bundle import Architecture
from tkd_host.data.examples import BALANCE

DISTILLATION_WEIGHT = 4.0  # beta of equation 5
_ABROAD = 0.5  # the same, on a device where the teacher may be wrong
_FOR_SEARCH = 0.25  # a balance that leaves the good programs most lists, since a search offers few others


@dataclass(frozen=True)
class TrainingRecipe:
    """These are the hyperparameters of one training run. The fields from `ranking` on weigh its losses."""

    steps: int
    rate: float
    weight_decay: float = 0.0
    clip: float = 1.0  # of the gradient's norm
    lists: int = 4  # a step ranks this many tasks' programs
    length: int = 24  # programs in a list
    balance: float = BALANCE  # how much less often a program is drawn if many others share its latency
    noise: float = 0.0  # added to the features
    ranking: float = 0.3  # LambdaRank
    regression: float = 1.0  # towards twice the logarithm of speed
    rmse: float = 0.0  # towards twice the label
    imitation: float = 0.0  # towards the teacher's scores
    attention: float = DISTILLATION_WEIGHT  # towards the teacher's attention maps


def reads_steps(shape: Architecture) -> bool:
    """Say whether a model reads a program's raw steps, as the papers' models do."""
    return not shape.features.endswith("tiles")


def _by_kernel(shape: Architecture) -> bool:
    """One short row a program makes a step cheap, and few tasks make it easy to overfit."""
    return shape.features == "gpu-tiles"


def _narrowness(shape: Architecture) -> float:
    """The rates for `tiles` suit layers of 64. A wider one sums more changed weights in each step."""
    return min(64 / shape.width, 1.0)


def from_random_weights(shape: Architecture, programs: int) -> TrainingRecipe:
    """Give the recipe for a new model, which learns from `programs` measurements."""
    if _by_kernel(shape):
        steps, rate = 50 + int(12 * programs**0.5), 8e-3 * _narrowness(shape)
        return TrainingRecipe(steps, rate, weight_decay=0.1, lists=8, length=32, noise=0.08)
    steps = min(50 + programs // 3, max(2400 if reads_steps(shape) else 6000, programs // 96))  # a large set, once
    if shape.network == "tlp":
        return TrainingRecipe(steps, 7e-4, weight_decay=1e-6, clip=0.5)
    if not reads_steps(shape):
        rate = 2e-3 * _narrowness(shape)
        return TrainingRecipe(steps, rate, weight_decay=0.1, lists=8, length=16, balance=_FOR_SEARCH, noise=0.05)
    if shape.network == "bilstm":
        return TrainingRecipe(steps, 1e-3, ranking=0.0, regression=0.0, rmse=1.0)
    return TrainingRecipe(steps, 2e-3 if shape.network == "mamba" else 1e-3, weight_decay=0.1)


def update(shape: Architecture, programs: int) -> TrainingRecipe:
    """Give the recipe by which a trained model learns a device's measurements."""
    recipe = replace(from_random_weights(shape, programs), weight_decay=0.0)
    if _by_kernel(shape):
        steps = min(int(4.5 * programs**0.5), 600)
        return replace(recipe, steps=steps, rate=recipe.rate / 8, noise=0.15)
    return replace(recipe, steps=min(20 + programs // 8, 400), rate=3e-4, attention=_ABROAD)


def bolder(recipe: TrainingRecipe) -> TrainingRecipe:
    """Double a recipe's learning rate."""
    return replace(recipe, rate=2 * recipe.rate)


def original_share(programs: int) -> float:
    """Give the original's weight in an adapted teacher's score. The fewer the labels, the less they are trusted."""
    return 0.5 / (1 + programs / 300)


def imitate(shape: Architecture) -> TrainingRecipe:
    """Give the recipe by which a student learns its teacher's labels of unmeasured programs."""
    rate = (4e-3 if _by_kernel(shape) else 1e-3) * _narrowness(shape)
    return TrainingRecipe(400, rate, lists=8, length=16, ranking=0.0)


def from_teacher(shape: Architecture, programs: int) -> TrainingRecipe:
    """Give the recipe by which a student learns from its teacher's own logs."""
    recipe = from_random_weights(shape, programs)
    if _by_kernel(shape):
        return replace(recipe, rate=recipe.rate / 2, weight_decay=0.0, ranking=0.0, regression=0.0, imitation=1.0)
    return recipe if reads_steps(shape) else replace(recipe, imitation=1.0)


def compress(shape: Architecture) -> TrainingRecipe:
    """Give the recipe by which a knowledge base learns its active column's labels of unmeasured programs."""
    recipe = imitate(shape)
    return replace(recipe, rate=1e-3) if _by_kernel(shape) else replace(recipe, steps=200, rate=5e-4, lists=4)
