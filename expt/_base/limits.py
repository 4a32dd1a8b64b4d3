"""The most that a config or a command may ask for. docs/configuration.md has the table."""

MOST_RANKS = 65_536
MOST_PROCESSES = 1024  # on one machine: ranks, a loader's workers, or a sweep's jobs at once
MOST_JOBS = 20_000
MOST_CLASSES = 10_000_000
MOST_STEPS = MOST_SAMPLES = 2**63 - 1  # sys.maxsize, which some write for "no end" and for "all"
MOST_SIZE = 10_000_000  # of a layer in channels, or of a sample along one axis
MOST_LAYERS = 1000
MOST_STAGES = 16  # each doubles the width
MOST_FACTOR = 1000  # by which a width or a radius grows; the order of a norm
MOST_PIXELS_ACROSS = 32_768
MOST_VOTES = 10_000
MOST_INPUT_NUMBERS = 100_000_000  # in one sample of an exported model
MOST_MAGNITUDE = 1e18  # of a rate, a weight or a distance; int64 holds it, and float32 its square

MOST_DEPTH = 32  # of mappings and lists within each other
MOST_VALUES = 1_000_000  # in a YAML file
MOST_REPEATED_VALUES = 100_000  # that aliases or interpolations add

LONGEST_WAIT = 20 * 86_400  # seconds; the system counts a wait's milliseconds in 31 bits
