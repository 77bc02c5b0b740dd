"""A user's own module, with settings and a helper, for the scenarios' functions to use."""

STEP = 1
GAIN = 3


def amplify(block):
    return block * GAIN
