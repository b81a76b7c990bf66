"""The last stage's part of a step. The arithmetic is on the device, in `shared/ops/sampling`."""
