"""Every figure that a review decides by, other than the user's noise settings, with its reason."""

# Noise

# One part of a step, such as an operator or the idle time, moves by this share between two runs.
# Public reruns of unchanged code show 4% for the idle time.
PART_MOVES = 0.05
# A period that rose by this share never passes, however noisy it is: a user would notice it.
PERIOD_THAT_MATTERS = 0.05
# A step this many deviations from the others is a hiccup. Normal noise does that once in a billion steps.
HICCUP_DEVIATIONS = 6
# Without a prediction, a flat result closes only if a gain of this share of the site would have shown.
WORTH_SEEING = 0.1
# With fewer steps, some kernel of a large model moves with a site by chance.
WITNESS_STEPS = 4
# A witness must leave at most this share of a site's spread, since among many kernels one explains a little.
WITNESS_LEAVES = 1 / 3

# Drift

# Fewer untouched kinds of kernel may agree by chance.
DRIFT_KINDS = 5
# They must hold all but this share of the untouched time, or else some kernels slowed and the device did not.
DRIFT_DISSENT = 0.2
# No clock moves by more than this share. The arms then ran under different conditions.
MOST_DRIFT = 0.25

# Steps and sites

# With a new length at each step some lengths repeat by chance, so a kind of step must be this share of all.
COMMON_SHARE = 0.1
# With this many loads in both arms, the steps of other loads can be left out, however many they are.
ENOUGH_LOADS = 10
# No fusion launches this many kernels more than it replaces, and every autotuner does.
BURST_LAUNCHES = 500
# Members of one site stand at most so many untouched kernels apart: a transformer's layer has fewer.
SITE_REACH = 64
# Trying every cut between two changes takes the product of their lengths. Past this, they stay one.
MOST_CUTS = 512
# A site is hidden if the step waits for no more than this share of it, as for its first kernel's launch.
HIDDEN_EXPOSURE = 0.2
# A guard's record keeps so many steps. By then their noise is down to what moves between runs.
RECORDED_STEPS = 20

# Work

# Tiles are padded, and shapes that vary agree only on average.
SAME_AMOUNT = 0.02
