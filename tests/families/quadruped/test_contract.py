from collections import Counter
from functools import partial

from tests.contract import loader_contract
from tests.contract.ranks import on_ranks
from tests.contract.training import Probe, fit
from tests.contract.two_ranks import DDP
from tests.families.quadruped.support import EVERY_MAP, make, write_small

AUGMENTED = {"flip": True, "color_jitter": (0.5, 0.3, 0.1)}


def make_balanced(root, **arguments):
    categories = ["horse", "cat"]
    return make(root, categories=categories, category_size=8, flip=True, **arguments)


def make_sequence(root, **arguments):
    return make(root, mode="sequence", num_frames=2, **EVERY_MAP, **AUGMENTED, **arguments)


def make_few_shot(root, **arguments):
    return make(
        root, mode="few_shot", flip=True, test_root=root / "few_shot_drawn_back", **arguments
    )


def make_image(root, **arguments):
    return make(root, mode="image", categories=["horse", "cow"], background=True, **arguments)


TestBalanced = loader_contract(write_small, make_balanced, each_once=False, whole=True)
TestSequence = loader_contract(write_small, make_sequence)
TestFewShot = loader_contract(write_small, make_few_shot)
TestImage = loader_contract(write_small, make_image)


class CategoryProbe(Probe):
    def __init__(self):
        super().__init__()
        self.categories = []

    def training_step(self, batch):
        self.categories.append((batch["category"], batch["sample_id"]))
        return super().training_step(batch)


def train_one_pass(build):
    options = DDP | {"max_epochs": 1, "limit_val_batches": 0}
    return fit(build(), options, model=CategoryProbe())[0].categories


def test_on_two_ranks_batches_hold_one_category_and_categories_get_equal_numbers(tree):
    # Three categories of five batches: the 15 would not divide between the ranks.
    build = partial(make, tree, categories=["giraffe", "horse", "cow"])
    for batches in on_ranks(train_one_pass, build):
        for categories, sample_ids in batches:
            assert set(categories) == {name.split("/")[1] for name in sample_ids}
        turns = Counter(tuple(categories) for categories, _ in batches)
        assert turns == {(name, name): 2 for name in ("giraffe", "horse", "cow")}
