from tests.contract import loader_contract
from tests.families.super_resolution.support import make_super_resolution, make_text_to_image, write


def make_synced_pairs(files, **arguments):
    return make_super_resolution(files, sync_buckets=True, crop="random", **arguments)


def make_with_text_features(files, **arguments):
    features = {"text_features": files.text_features, "max_text_length": 16}
    return make_text_to_image(files, flip=True, **features, **arguments)


TestSuperResolution = loader_contract(write, make_synced_pairs)
TestTextToImage = loader_contract(write, make_with_text_features)
