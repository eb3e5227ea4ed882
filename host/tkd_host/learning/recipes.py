"""How long each kind of training run runs, and what weighs in its loss."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tkd_core.costmodel.bundle import Architecture

DISTILLATION_WEIGHT = 0.5  # beta of equation 5


@dataclass(frozen=True)
class TrainingRecipe:
    """These are the hyperparameters of one training run. The fields from `ranking` on weigh its losses."""

    steps: int
    rate: float
    weight_decay: float = 0.0
    clip: float = 1.0  # of the gradient's norm
    lists: int = 4  # a step ranks this many tasks' programs
    length: int = 24  # programs in a list
    noise: float = 0.0  # added to the features
    ranking: float = 1.0  # LambdaRank
    regression: float = 0.0  # towards twice the logarithm of speed
    rmse: float = 0.0  # towards twice the label
    imitation: float = 0.0  # towards the teacher's scores
    attention: float = DISTILLATION_WEIGHT  # towards the teacher's attention maps


def is_published(shape: Architecture) -> bool:
    """Say whether this is one of the papers' models, which keep the papers' losses."""
    return shape.features in ("primitives", "hardware")


def _by_kernel(shape: Architecture) -> bool:
    """One short row a program makes a step cheap, and few tasks make it easy to overfit."""
    return shape.features == "gpu-tiles"


def from_random_weights(shape: Architecture, programs: int) -> TrainingRecipe:
    """Give the recipe for a new model, which learns from `programs` measurements."""
    if _by_kernel(shape):
        steps = 50 + int(12 * programs**0.5)
        return TrainingRecipe(
            steps, 8e-3, weight_decay=0.1, lists=8, length=32, noise=0.08, ranking=0.3, regression=1.0
        )
    steps = min(50 + programs // 3, max(6000, programs // 96))  # a large set is seen about once
    if shape.network == "tlp":
        return TrainingRecipe(steps, 7e-4, weight_decay=1e-6, clip=0.5)
    if shape.network == "bilstm":
        return TrainingRecipe(steps, 1e-3, ranking=0.0, rmse=1.0)
    return TrainingRecipe(steps, 2e-3, weight_decay=0.1, regression=0.0 if is_published(shape) else 1.0)


def update(shape: Architecture, programs: int) -> TrainingRecipe:
    """Give the recipe by which a trained model learns a device's measurements."""
    recipe = replace(from_random_weights(shape, programs), weight_decay=0.0)
    if _by_kernel(shape):
        return replace(recipe, steps=min(int(4.5 * programs**0.5), 600), rate=1e-3, noise=0.15)
    return replace(recipe, steps=min(20 + programs // 8, 400), rate=3e-4)


def bolder(recipe: TrainingRecipe) -> TrainingRecipe:
    """Double a recipe's learning rate."""
    return replace(recipe, rate=2 * recipe.rate)


def original_share(programs: int) -> float:
    """Give the original's weight in an adapted teacher's score. The fewer the labels, the less they are trusted."""
    return 0.5 / (1 + programs / 300)


def imitate(shape: Architecture) -> TrainingRecipe:
    """Give the recipe by which a student learns its teacher's labels of unmeasured programs."""
    return TrainingRecipe(400, 4e-3 if _by_kernel(shape) else 1e-3, lists=8, length=16, ranking=0.0, regression=1.0)


def from_teacher(shape: Architecture, programs: int) -> TrainingRecipe:
    """Give the recipe by which a student learns from its teacher's own logs."""
    recipe = from_random_weights(shape, programs)
    if _by_kernel(shape):
        return replace(recipe, rate=4e-3, weight_decay=0.0, ranking=0.0, regression=0.0, imitation=1.0)
    return recipe


def compress(shape: Architecture) -> TrainingRecipe:
    """Give the recipe by which a knowledge base learns its active column's labels of unmeasured programs."""
    recipe = imitate(shape)
    return replace(recipe, rate=1e-3) if _by_kernel(shape) else replace(recipe, steps=200, rate=5e-4, lists=4)
