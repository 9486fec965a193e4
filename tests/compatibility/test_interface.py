import pytest

from tests.compatibility import fixtures, interface


@pytest.fixture(scope="module")
def changes():
    return interface.compare(fixtures.read(fixtures.INTERFACE), interface.describe())


def test_nothing_that_users_rely_on_has_changed(changes):
    assert not changes.breaks, "\n".join(["These break users' code:", *changes.breaks])


def test_every_compatible_addition_is_recorded(changes):
    heading = f"These break nothing. Record them with `{fixtures.COMMAND}`:"
    assert not changes.additions, "\n".join([heading, *changes.additions])


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda path, size=1, *, flip=False, more=0: None, False),
        (lambda path, size=1, more=0, *, flip=False: None, False),
        (lambda path="", size=1, *, flip=False: None, False),
        (lambda path, size=1, *, flip=False, more: None, True),
        (lambda path, more=0, size=1, *, flip=False: None, True),
        (lambda path, size=2, *, flip=False: None, True),
        (lambda path, *, size=1, flip=False: None, True),
        (lambda file, size=1, *, flip=False: None, True),
        (lambda path, size=1: None, True),
    ],
)
def test_a_break_is_told_from_an_addition(changed, breaks):
    recorded = interface.describe_object("read", lambda path, size=1, *, flip=False: None)
    changes = interface.compare(recorded, interface.describe_object("read", changed))
    assert bool(changes.breaks) == breaks
