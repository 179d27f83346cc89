"""What the libraries print, as tables. Where two rows match one line, the earlier row wins."""

from unhang.facts.sources.logs.messages import builds, devices, launch, limits, network, program

SIGNATURES = (*builds.ROWS, *devices.ROWS, *limits.ROWS, *network.ROWS, *launch.ROWS, *program.ROWS)
VAGUE_SIGNATURES = network.VAGUE_ROWS
